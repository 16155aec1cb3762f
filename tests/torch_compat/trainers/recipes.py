"""The manual's recipes, and the traps beside them, with seeded samplers in each stack."""

import itertools

import accelerate
import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torch_compat as tc
from tests.torch_compat.trainers.scripts import (
    BATCH,
    DATA,
    EPOCHS,
    RANK,
    SIZE,
    WORLD,
    Recorder,
    make_fabric,
    make_hf_trainer,
    make_trainer,
)

STEPS = SIZE // BATCH // WORLD
EVALUATED = 13  # which no number of ranks or batch size here divides


def sampler():
    return tc.WeightedRandomSampler(DATA + 1, SIZE, seed=0)


def shard():
    return sampler().shard(WORLD, RANK)


def sought(sampler, epoch, steps):
    sampler.seek(epoch, steps * BATCH * WORLD)
    return sampler


def items(*loaders):
    return [item for loader in loaders for batch in loader for item in batch.tolist()]


def plain(workers=0):
    return DataLoader(DATA, BATCH, sampler=shard(), num_workers=workers)


def stateful(workers=0):
    return StatefulDataLoader(DATA, BATCH, sampler=shard(), num_workers=workers)


def batched():
    return DataLoader(DATA, batch_sampler=shard().batched(BATCH))


def tensors(sampler):
    return DataLoader(DATA, None, sampler=sampler.batched(BATCH, tensors=True))


def fit(folder, make_loader, resume_at=None, save_every=2, **options):
    for checkpoint in [None] if resume_at is None else [None, folder / f"step={resume_at}.ckpt"]:
        model = Recorder(make_loader)
        make_trainer(folder, save_every, **options).fit(model, ckpt_path=checkpoint)
    return [item for epoch in model.epochs.values() for item in epoch]


def fit_after_seek(folder, **options):
    loader = DataLoader(DATA, BATCH, sampler=sought(shard(), 0, 2))
    return fit(folder, lambda: loader, **options)


def cycling(folder, seed, workers=0, resume_at=None):
    def loaders():
        short = tc.SubsetRandomSampler(range(2 * BATCH * WORLD), seed=seed)
        kind = DataLoader if resume_at is None else StatefulDataLoader
        return {
            "long": kind(DATA, batch_size=BATCH, sampler=shard()),
            "short": kind(DATA, batch_size=BATCH, sampler=short, num_workers=workers),
        }

    torch.manual_seed(0)
    return fit(folder, loaders, resume_at)


class OneModelOnAllRanks(lightning.pytorch.strategies.DDPStrategy):
    """As under tensor parallelism, the data-parallel group is not the world."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


def share_of(strategy):
    return getattr(strategy, "distributed_sampler_kwargs", None) or {"num_replicas": 1, "rank": 0}


def fit_one_model(folder):
    strategy = OneModelOnAllRanks() if WORLD > 1 else "auto"
    own = sampler().shard(**share_of(strategy))
    return fit(folder, lambda: DataLoader(DATA, BATCH, sampler=own), strategy=strategy)


def accelerated(loader, first_epoch=0, skip=0):
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    loader = accelerator.prepare(loader)
    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)
        seen += items(accelerator.skip_first_batches(loader, skip) if skip else loader)
        skip = 0
    return seen


def skipped_as_before_1_15(_):
    """Those versions of Accelerate gave the skipping loader a count of its own."""
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(DATA, BATCH, sampler=sampler()))
    loader.set_epoch(2)
    rest = accelerator.skip_first_batches(loader, 2)
    rest.iteration = 0
    return items(rest)


def after_seek(prepare, sampler):
    loader = prepare(DataLoader(DATA, BATCH, sampler=sought(sampler, 1, 2)))
    assert len(loader) == STEPS - 2
    return items(loader, loader)


def rolled_back(prepare, sampler, steps=2):
    loader = prepare(DataLoader(DATA, BATCH, sampler=sampler))
    items(*[loader] * EPOCHS)
    sought(sampler, 1, steps)
    return items(loader, loader)


def fabric_after_a_look(_):
    own = sought(shard(), 1, 2)
    loader, seen = make_fabric().setup_dataloaders(DataLoader(DATA, BATCH, sampler=own)), []
    next(iter(loader))
    for epoch in range(1, EPOCHS):
        own.set_epoch(epoch)
        seen += items(loader)
    return seen


def accelerate_after_a_look(_):
    loader = DataLoader(DATA, BATCH, sampler=sought(sampler(), 1, 2))
    loader, seen = accelerate.Accelerator(cpu=True).prepare(loader), []
    next(iter(loader))
    for epoch in range(1, EPOCHS):
        loader.set_epoch(epoch)
        seen += items(loader)
    return seen


def hidden_from_set_epoch():
    class Batches:
        inner = shard().batched(BATCH)

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return len(self.inner)

    return DataLoader(DATA, batch_sampler=Batches(), num_workers=1)


def after_load_state(folder, tell_epoch, steps=2, workers=0):
    def start(sampler):
        configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        loader = DataLoader(DATA, BATCH, sampler=sampler, num_workers=workers)
        return accelerator, accelerator.prepare(loader)

    accelerator, loader = start(sampler())
    items(loader)
    items(itertools.islice(loader, steps) if steps else [])
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator, loader = start(resumed := sampler())
    accelerator.load_state(folder)
    tell_epoch(loader, resumed)
    return items(loader, loader)


def fabric_resumed(epochs, steps, workers=0, sets_epoch=False):
    """`steps` is None for a checkpoint after the loop over the last of `epochs`."""
    fabric, first, second = make_fabric(), stateful(workers), stateful(workers)
    loader = fabric.setup_dataloaders(first)
    items(*[loader] * epochs)
    if steps is not None:
        list(zip(range(steps), loader, strict=False))
    second.load_state_dict(first.state_dict())
    loader, seen = fabric.setup_dataloaders(second), []
    for epoch in range(epochs, EPOCHS):
        if sets_epoch:
            second.sampler.set_epoch(epoch)
        seen += items(loader)
    return seen


def hugging_face(folder, make_sampler=sampler):
    runs, own = [], make_sampler()  # one sampler for both, so the second starts in a later epoch
    for checkpoint in None, str(folder / f"checkpoint-{STEPS + 2}"):
        trainer = make_hf_trainer(own, folder, STEPS + 2)
        trainer.train(checkpoint)
        runs.append(trainer.model.seen)
    return runs


def validation_share(**share):
    return tc.SequentialSampler(range(EVALUATED)).shard(**share, pad=True)


def evaluate_with_ddp(_):
    share = tc.SequentialSampler(range(EVALUATED)).shard(WORLD, RANK)
    return share.gather(torch.cat(list(DataLoader(DATA, BATCH, sampler=share)))).tolist()


def evaluate_with_fabric(_):
    fabric = make_fabric()
    share = validation_share(**share_of(fabric.strategy))
    loader = fabric.setup_dataloaders(DataLoader(DATA, BATCH, sampler=share))
    return share.gather(torch.cat(list(loader))).tolist()


def evaluate_with_lightning(folder):
    class Model(Recorder):
        def val_dataloader(self):
            self.share, self.values = validation_share(**share_of(self.trainer)), []
            return DataLoader(DATA, BATCH, sampler=self.share)

        def validation_step(self, batch):
            self.values.append(batch)

        def on_validation_epoch_end(self):
            self.gathered = self.share.gather(torch.cat(self.values))

    make_trainer(folder).validate(model := Model(None), verbose=False)
    return model.gathered.tolist()


def evaluate_with_accelerate(_):
    accelerator, dataset = accelerate.Accelerator(cpu=True), DATA[:EVALUATED]
    loader = accelerator.prepare(DataLoader(dataset, BATCH, sampler=tc.SequentialSampler(dataset)))
    return items(accelerator.gather_for_metrics(batch) for batch in loader)


def evaluate_with_hf_trainer(folder):
    dataset = [{"item": item} for item in range(EVALUATED)]
    predictions = make_hf_trainer(tc.SequentialSampler(dataset), folder).predict(dataset)[0]
    return predictions[-1].tolist() if isinstance(predictions, tuple) else predictions.tolist()


def gather_from_every_sampler(_):
    """Whether each gives what one process sees, whatever its padding and the kind of values."""
    from tests.torch_compat.samplers.each_sampler import SAMPLERS

    def flat(sampler):
        return [x for unit in sampler for x in (unit if isinstance(unit, list) else [unit])]

    agree = []
    lone = {"one item": lambda: tc.RandomSampler(range(1), seed=0)}
    wide = {"wide buckets": lambda: tc.BucketBatchSampler([1] * 15, 5, seed=0)}
    for make in (SAMPLERS | lone | wide).values():
        for pad, container in (True, list), (False, torch.tensor):
            share = make().shard(WORLD, RANK, pad=pad)
            agree.append(list(map(int, share.gather(container(flat(share))))) == flat(make()))
    whole = sampler().shard(1, 0)  # every process serves the one rank
    return [*agree, whole.gather(list(whole)) == list(sampler())]


def gather_too_few(_):
    share = shard()
    return share.gather(list(share)[: -1 if RANK == WORLD - 1 else None])


def looks_in_a_process_group(_):
    assert dist.is_initialized() == (WORLD > 1)
    loaders = (
        DataLoader(range(1000), 10, sampler=tc.RandomSampler(range(1000), seed=seed))
        for seed in (None, 0)
    )
    return [len(set(items(next(iter(loader)) for _ in range(50)))) for loader in loaders]


RECIPES = {
    "lightning": lambda folder: fit(folder, plain),
    "lightning, global": lambda folder: fit(
        folder, lambda: DataLoader(DATA, BATCH, sampler=tc.RandomSampler(DATA, seed=0))
    ),
    "lightning, batched": lambda folder: fit(folder, batched, use_distributed_sampler=False),
    "lightning, batched and replaced": lambda folder: fit(folder, batched),
    "lightning, batched without a seed": lambda folder: fit(
        folder, lambda: DataLoader(DATA, batch_sampler=tc.RandomSampler(DATA).batched(BATCH))
    ),
    "lightning, tensors": lambda folder: fit(folder, lambda: tensors(shard())),
    "lightning, split twice": lambda folder: fit(
        folder,
        lambda: DataLoader(
            DATA, None, sampler=torch.utils.data.BatchSampler(shard(), BATCH, False)
        ),
    ),
    "lightning, after seek": fit_after_seek,
    "lightning, after seek, reloading": lambda folder: fit_after_seek(
        folder, reload_dataloaders_every_n_epochs=1
    ),
    "lightning, reloading, workers": lambda folder: fit(
        folder, lambda: plain(1), reload_dataloaders_every_n_epochs=1
    ),
    "lightning, mid-epoch": lambda folder: fit(folder, stateful, STEPS + 2),
    "lightning, mid-epoch, workers": lambda folder: fit(folder, lambda: stateful(1), STEPS + 2),
    "lightning, epoch's end": lambda folder: fit(folder, stateful, STEPS),
    "lightning, epoch's end, workers": lambda folder: fit(folder, lambda: stateful(1), STEPS),
    "lightning, no loader state": lambda folder: fit(folder, plain, STEPS),
    "lightning, no loader state, workers": lambda folder: fit(folder, lambda: plain(1), STEPS),
    "lightning, between epochs": lambda folder: fit(folder, lambda: plain(1), 2 * STEPS, None),
    "lightning, between epochs, loader state": lambda folder: fit(
        folder, lambda: stateful(1), 2 * STEPS, None
    ),
    "lightning, one model on all ranks": fit_one_model,
    "lightning, cycling": lambda folder: cycling(folder, None),
    "lightning, cycling, seeded": lambda folder: cycling(folder, 0),
    "lightning, cycling, seeded, workers": lambda folder: cycling(folder, 0, 1),
    "lightning, cycling, resumed": lambda folder: cycling(folder, 0, 0, STEPS + 4),
    "fabric": lambda _: items(*[make_fabric().setup_dataloaders(plain())] * EPOCHS),
    "fabric, after seek": lambda _: after_seek(make_fabric().setup_dataloaders, shard()),
    "fabric, after seek, global": lambda _: after_seek(make_fabric().setup_dataloaders, sampler()),
    "fabric, rolled back": lambda _: rolled_back(make_fabric().setup_dataloaders, shard()),
    "fabric, after a look": fabric_after_a_look,
    "accelerate, rolled back": lambda _: rolled_back(
        accelerate.Accelerator(cpu=True).prepare, sampler()
    ),
    "accelerate, seek to an epoch's end": lambda _: rolled_back(
        accelerate.Accelerator(cpu=True).prepare, sampler(), STEPS
    ),
    "lightning, hidden": lambda folder: fit(
        folder, hidden_from_set_epoch, use_distributed_sampler=False
    ),
    "fabric, mid-epoch": lambda _: fabric_resumed(1, 2),
    "fabric, mid-epoch, workers": lambda _: fabric_resumed(1, 2, workers=1),
    "fabric, mid-epoch, set_epoch too": lambda _: fabric_resumed(1, 2, sets_epoch=True),
    "fabric, last batch": lambda _: fabric_resumed(1, STEPS),
    "fabric, after the first epoch": lambda _: fabric_resumed(1, None),
    "fabric, after the first epoch, workers": lambda _: fabric_resumed(1, None, workers=1),
    "fabric, after the second epoch": lambda _: fabric_resumed(2, None),
    "accelerate": lambda _: accelerated(DataLoader(DATA, BATCH, sampler=sampler())),
    "accelerate, batched": lambda _: accelerated(
        DataLoader(DATA, batch_sampler=sampler().batched(BATCH))
    ),
    "accelerate, tensors": lambda _: accelerated(tensors(sampler())),
    "accelerate, tensors, resumed": lambda _: accelerated(tensors(sampler()), 1),
    "accelerate, mid-epoch": lambda _: accelerated(
        DataLoader(DATA, BATCH, sampler=sampler()), 1, 2
    ),
    "accelerate, before 1.15": skipped_as_before_1_15,
    "accelerate, after seek": lambda _: after_seek(
        accelerate.Accelerator(cpu=True).prepare, sampler()
    ),
    "accelerate, load_state and seek": lambda folder: after_load_state(
        folder, lambda _, sampler: sampler.seek(1, 0)
    ),
    "accelerate, load_state and set_epoch": lambda folder: after_load_state(
        folder, lambda loader, _: loader.set_epoch(1)
    ),
    "accelerate, load_state between epochs, workers": lambda folder: after_load_state(
        folder, lambda loader, _: loader.set_epoch(1), 0, 1
    ),
    "accelerate, after a look": accelerate_after_a_look,
    "accelerate, load_state alone": lambda folder: after_load_state(folder, lambda *_: None),
    "accelerate, sharded": lambda _: accelerated(plain()),
    "hugging face": hugging_face,
    "hugging face, after seek": lambda folder: hugging_face(
        folder, lambda: sought(sampler(), 0, 2)
    ),
    "evaluation, ddp": evaluate_with_ddp,
    "evaluation, fabric": evaluate_with_fabric,
    "evaluation, lightning": evaluate_with_lightning,
    "evaluation, accelerate": evaluate_with_accelerate,
    "evaluation, hugging face": evaluate_with_hf_trainer,
    "gather": gather_from_every_sampler,
    "gather, too few values": gather_too_few,
    "looks": looks_in_a_process_group,
}


def outcomes(root, names=RECIPES):
    results = {}
    for number, name in enumerate(names):
        try:
            results[name] = RECIPES[name](root / str(number))
        except (RuntimeError, TypeError, ValueError) as error:
            results[name] = repr([error, error.__context__])  # Lightning's teardown may fail too
    return results
