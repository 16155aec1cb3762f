"""Training scripts that take their samplers from `library`: torch's module, or ours.

Each returns, for each epoch that it ran, the items that this process trained on.
"""

import dataclasses
import itertools
import os

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

SIZE, BATCH, EPOCHS = 48, 4, 3
DATA = torch.arange(SIZE)
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def weighted(library, generator):
    return library.WeightedRandomSampler(DATA + 1, SIZE, False, generator)


class Wrapped(torch.utils.data.DistributedSampler):
    """How scripts usually split a weighted sampler: the same draws on each rank, then a slice."""

    def __init__(self, sampler):
        super().__init__(sampler, WORLD, RANK)

    def __iter__(self):
        self.dataset.generator = torch.Generator().manual_seed(self.epoch)
        return iter(list(self.dataset)[RANK::WORLD])


# Each shows every item once an epoch, so that a lost item can be seen.
KINDS = {
    "random": lambda library, generator: library.RandomSampler(DATA, generator=generator),
    "subset": lambda library, generator: library.SubsetRandomSampler(range(SIZE), generator),
    "weighted": weighted,
    "sequential": lambda library, _: library.SequentialSampler(DATA),
    "distributed": lambda library, _: library.DistributedSampler(DATA, WORLD, RANK, seed=42),
    "subclass": lambda library, generator: type("Own", (library.RandomSampler,), {})(
        DATA, generator=generator
    ),
    "wrapped": lambda library, generator: Wrapped(weighted(library, generator)),
}

ENDINGS = {
    "exhausted": list,
    "break": lambda loader: list(itertools.islice(loader, len(loader) - 2)),
    "zip": lambda loader: [batch for _, batch in zip(range(len(loader)), loader, strict=False)],
    "next x len": lambda loader: list(map(next, [iter(loader)] * len(loader))),
}


@dataclasses.dataclass(frozen=True)
class Script:
    stack: str
    kind: str
    ending: str = "exhausted"
    seeding: str = "global"  # or "generator", either with " by rank"; or "reseeded" each epoch
    before_each_epoch: str = ""  # "a peek", "a peek on rank 0" or "a pass on rank 0"
    sets_epoch: bool = True
    batched: bool = False
    workers: int = 0

    def __str__(self):
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        changed = {name: value for name, value in vars(self).items() if value != defaults[name]}
        return ", ".join(v if isinstance(v, str) else f"{k}={v}" for k, v in changed.items())

    def run(self, library, folder, resume):
        """With `resume`, only what comes after a checkpoint that an earlier run left."""
        seed = 7 + RANK * self.seeding.endswith("by rank")
        torch.manual_seed(seed)
        has_own = self.seeding.startswith(("generator", "reseeded"))
        generator = torch.Generator().manual_seed(seed) if has_own else None
        sampler = KINDS[self.kind](library, generator)
        given = {"sampler": sampler, "batch_size": BATCH}
        if self.batched:
            given = {"batch_sampler": library.BatchSampler(sampler, BATCH, False)}
        loader = DataLoader(DATA, num_workers=self.workers, **given)
        return STACKS[self.stack](self, loader, sampler, folder, resume)


def own_loop(script, loader, sampler, folder, resume):
    checkpoint, epochs = folder / f"random-{RANK}.pt", []
    if resume:
        torch.set_rng_state(torch.load(checkpoint))
    for epoch in range(EPOCHS - 1 if resume else 0, EPOCHS):
        torch.save(torch.get_rng_state(), checkpoint)
        if script.seeding == "reseeded":
            sampler.generator.manual_seed(100 + epoch)
        if script.sets_epoch and isinstance(sampler, torch.utils.data.DistributedSampler):
            sampler.set_epoch(epoch)
        extra = script.before_each_epoch
        if extra and (RANK == 0 or "rank 0" not in extra):
            list(itertools.islice(loader, 1 if "peek" in extra else None))
        epochs.append(torch.cat(ENDINGS[script.ending](loader)).tolist())
    return epochs


def ddp(script, loader, *rest):
    model = torch.nn.Linear(1, 1)
    model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    epochs = own_loop(script, loader, *rest)
    for batch in torch.tensor(epochs).float().view(-1, BATCH, 1):  # hangs if ranks are unequal
        model(batch).sum().backward()
    return epochs


def with_accelerate(script, loader, *rest):
    return own_loop(script, accelerate.Accelerator(cpu=True).prepare(loader), *rest)


def make_fabric():
    ranks = {"devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto"}
    fabric = lightning.Fabric(accelerator="cpu", **ranks)
    fabric.launch()
    return fabric


def with_fabric(script, loader, *rest):
    return own_loop(script, make_fabric().setup_dataloaders(loader), *rest)


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.make_loader, self.epochs = make_loader, {}

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        items = batch["short"] if isinstance(batch, dict) else batch
        self.epochs.setdefault(self.current_epoch, []).extend(items.tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_trainer(folder, save_every=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ranks = {"accelerator": "cpu", "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto"}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder,
        "{step}",
        save_top_k=-1,
        every_n_train_steps=save_every,
        enable_version_counter=False,
    )
    return lightning.Trainer(callbacks=[saver], max_epochs=EPOCHS, **quiet | ranks | options)


def with_lightning(script, loader, sampler, folder, resume):
    steps = SIZE // BATCH // WORLD - 2 * (script.ending == "break")
    model = Recorder(lambda: loader)
    checkpoint = folder / f"step={(EPOCHS - 1) * steps}.ckpt" if resume else None
    make_trainer(folder, limit_train_batches=steps).fit(model, ckpt_path=checkpoint)
    return list(model.epochs.values())


class Linear(torch.nn.Linear):
    def forward(self, item):
        self.seen += item.tolist()
        return {"loss": self.weight.sum() + self.bias.sum(), "logits": item}


def make_hf_trainer(sampler, folder, save_every=10**6, **options):
    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return sampler

        _get_eval_sampler = _get_train_sampler

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    sizes = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH}
    arguments = transformers.TrainingArguments(
        str(folder), num_train_epochs=EPOCHS, save_steps=save_every, **quiet, **sizes
    )
    model = Linear(1, 1)
    model.seen = []
    return Trainer(model, arguments, train_dataset=[{"item": i} for i in range(SIZE)], **options)


def with_hf_trainer(script, loader, sampler, folder, resume):
    step = (EPOCHS - 1) * SIZE // BATCH // WORLD + 2
    trainer = make_hf_trainer(sampler, folder, step)
    trainer.train(str(folder / f"checkpoint-{step}") if resume else None)
    seen, each = trainer.model.seen, SIZE // WORLD
    return [seen[start : start + each] for start in range(0, len(seen), each)]


STACKS = {
    "plain": own_loop,
    "ddp": ddp,
    "accelerate": with_accelerate,
    "fabric": with_fabric,
    "lightning": with_lightning,
    "hf": with_hf_trainer,
}


def all_scripts():
    shuffling = "random", "subset", "weighted"
    for stack in "plain", "accelerate", "fabric":
        for kind, ending in itertools.product(shuffling, ENDINGS):
            yield Script(stack, kind, ending)
        for kind in shuffling:
            for seeding in "generator", "reseeded", "global by rank", "generator by rank":
                yield Script(stack, kind, seeding=seeding)
            yield Script(stack, kind, before_each_epoch="a peek")
        yield Script(stack, "sequential")
        yield Script(stack, "weighted", "next x len", "reseeded", workers=1)
    extras = "", "a peek", "a peek on rank 0", "a pass on rank 0"
    for kind, ending, extra in itertools.product(("distributed", "wrapped"), ENDINGS, extras):
        yield Script("ddp", kind, ending, before_each_epoch=extra)
    for extra in extras:
        yield Script("ddp", "distributed", before_each_epoch=extra, sets_epoch=False)
    yield Script("ddp", "distributed", before_each_epoch="a pass on rank 0", batched=True)
    yield Script("accelerate", "random", "break", "generator by rank", batched=True)
    yield Script("fabric", "distributed", "break")
    yield Script("fabric", "subclass", seeding="global by rank")
    yield Script("accelerate", "subclass", seeding="generator by rank")
    for kind in "random", "weighted", "subclass":
        yield Script("lightning", kind, seeding="global by rank")
        yield Script("hf", kind, seeding="generator by rank")
    yield Script("lightning", "subset", "break")
    yield Script("lightning", "distributed", workers=1)
    yield Script("hf", "subset")


def outcomes(library, root):
    """For each script: a run, the same again, and its end after a resume. Or else its error."""
    results = {}
    for number, script in enumerate(all_scripts()):
        (folder := root / library.__name__ / str(number)).mkdir(parents=True, exist_ok=True)
        try:
            results[str(script)] = [
                script.run(library, folder, resume) for resume in (False, False, True)
            ]
        except (RuntimeError, TypeError, ValueError) as error:
            results[str(script)] = repr(error)
    return results
