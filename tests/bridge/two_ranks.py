"""Run under torchrun: trains through each stack, and writes down what this rank saw."""

import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torch_compat as tc

SIZE, BATCH = 48, 4
DATA = torch.arange(SIZE)


def sampler():
    return tc.WeightedRandomSampler(DATA + 1, SIZE, seed=0)


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.weight, self.make_loader, self.seen = (
            torch.nn.Parameter(torch.ones(1)),
            make_loader,
            [],
        )

    def train_dataloader(self):
        return self.make_loader()

    val_dataloader = train_dataloader

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight.sum()

    def validation_step(self, batch):
        self.seen += batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(folder, save_every=2, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=save_every
    )
    return lightning.Trainer(callbacks=[saver], max_epochs=3, **quiet, **ranks, **options)


def fit(folder, make_loader, resume_at=None, **options):
    for checkpoint in [None] if resume_at is None else [None, folder / f"step={resume_at}.ckpt"]:
        model = Recorder(make_loader)
        trainer(folder, limit_val_batches=0, **options).fit(model, ckpt_path=checkpoint)
    return model.seen


def plain(workers=0):
    return DataLoader(DATA, BATCH, sampler=sampler().shard(), num_workers=workers)


def stateful(workers=0):
    return StatefulDataLoader(DATA, BATCH, sampler=sampler().shard(), num_workers=workers)


def sought():
    loader = plain()
    loader.sampler.seek(0, 4 * BATCH)
    return loader


def batched():
    return DataLoader(DATA, batch_sampler=sampler().shard().batched(BATCH))


def tensors():
    return DataLoader(DATA, None, sampler=sampler().shard().batched(BATCH, tensors=True))


def validate(folder):
    shares = tc.DistributedSampler(range(7), shuffle=False, pad=False)
    model = Recorder(lambda: DataLoader(DATA, BATCH, sampler=shares))
    trainer(folder).validate(model, verbose=False)
    return model.seen


def accelerated(loader, first_epoch=0, skip=0):
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    loader = accelerator.prepare(loader)
    for epoch in range(first_epoch, 3):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, skip) if epoch == first_epoch else loader
        seen += [item for batch in batches for item in batch.tolist()]
    return seen


class Linear(torch.nn.Linear):
    def forward(self, item):
        self.seen += item.tolist()
        return {"loss": self.weight.sum() + self.bias.sum()}


class Trainer(transformers.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return sampler()


def hugging_face(folder):
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        num_train_epochs=3,
        save_steps=8,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    runs = []
    for checkpoint in None, str(folder / "checkpoint-8"):
        model = Linear(1, 1)
        model.seen = []
        Trainer(model, arguments, train_dataset=[{"item": i} for i in range(SIZE)]).train(
            checkpoint
        )
        runs.append(model.seen)
    return runs


def after_a_look_on_one_rank(_):
    unsharded = sampler()
    if torch.distributed.get_rank() == 0:
        next(iter(unsharded))
    return list(unsharded)


SCENARIOS = {
    "lightning": lambda folder: fit(folder, plain),
    "lightning, global": lambda folder: fit(
        folder, lambda: DataLoader(DATA, BATCH, sampler=sampler())
    ),
    "lightning, batched": lambda folder: fit(folder, batched, use_distributed_sampler=False),
    "lightning, batched and replaced": lambda folder: fit(folder, batched),
    "lightning, tensors": lambda folder: fit(folder, tensors),
    "lightning, after seek": lambda folder: fit(folder, sought),
    "lightning, validation": validate,
    "lightning, mid-epoch": lambda folder: fit(folder, stateful, 8),
    "lightning, mid-epoch, workers": lambda folder: fit(folder, lambda: stateful(1), 8),
    "lightning, epoch's end": lambda folder: fit(folder, stateful, 6),
    "lightning, epoch's end, workers": lambda folder: fit(folder, lambda: stateful(1), 6),
    "lightning, no loader state": lambda folder: fit(folder, plain, 6),
    "lightning, no loader state, workers": lambda folder: fit(folder, lambda: plain(1), 6),
    "lightning, between epochs": lambda folder: fit(folder, lambda: plain(1), 12, save_every=None),
    "lightning, between epochs, loader state": lambda folder: fit(
        folder, lambda: stateful(1), 12, save_every=None
    ),
    "accelerate": lambda _: accelerated(DataLoader(DATA, BATCH, sampler=sampler())),
    "accelerate, batched": lambda _: accelerated(
        DataLoader(DATA, batch_sampler=sampler().batched(BATCH))
    ),
    "accelerate, tensors": lambda _: accelerated(
        DataLoader(DATA, None, sampler=sampler().batched(BATCH, tensors=True))
    ),
    "accelerate, mid-epoch": lambda _: accelerated(
        DataLoader(DATA, BATCH, sampler=sampler()), 1, 2
    ),
    "accelerate, sharded": lambda _: accelerated(plain()),
    "hugging face": hugging_face,
    "no seed": lambda _: list(tc.RandomSampler(DATA)),
    "a look on one rank": after_a_look_on_one_rank,
}

if __name__ == "__main__":
    root, results = Path(sys.argv[1]), {}
    torch.distributed.init_process_group("gloo")
    for number, (name, scenario) in enumerate(SCENARIOS.items()):
        try:
            results[name] = scenario(root / str(number))
        except (RuntimeError, TypeError, ValueError) as error:
            results[name] = str(error)
    (root / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
