"""Workarounds for Accelerate.

Accelerate distributes batches to the ranks itself, so it needs an unsharded sampler. Its loader
counts passes in `iteration` and gives that count to `set_epoch` as each pass starts. The call can
overwrite the user's epoch, and it does not reach every sampler.
"""

import torch

from torch_compat._trainers.call_stack import Callers, PassStart

_MODULE = "accelerate.data_loader"


def adjust_pass(callers: Callers, start: PassStart) -> None:
    # With a `BatchSamplerShard`, every rank reads all the batches and keeps its own. With a
    # `DataLoaderDispatcher`, one rank reads them and sends them to the others.
    batch_sharder = callers.find(
        _MODULE, "BatchSamplerShard._iter_with_no_split", "BatchSamplerShard._iter_with_split"
    )
    dispatcher = callers.find(_MODULE, "DataLoaderDispatcher.__iter__")
    is_sharding = batch_sharder is not None and batch_sharder.num_processes > 1
    if start.replicas > 1 and (is_sharding or dispatcher is not None):
        raise RuntimeError(
            "Accelerate deals batches out to the ranks itself, so a sharded sampler would lose "
            "most of its data: give it the global sampler, without .shard()"
        )
    start.needs_lists = batch_sharder is not None  # it pads a short batch by joining lists

    loader = callers.find(_MODULE, "DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")
    if loader is None:
        return
    epochs = start.epochs
    is_skipping = callers.find(_MODULE, "SkipBatchSampler.__iter__") is not None
    # `DataLoaderShard` calls `set_epoch` on the batch sampler too if it has one, which makes two.
    calls_twice = dispatcher is None and hasattr(loader.batch_sampler, "set_epoch")
    start.prefer_user_epoch(trainer_calls=2 if calls_twice else 1)
    # The loader's `set_epoch` does not get through the wrapper of `skip_first_batches`, nor to a
    # sampler of tensor batches. The sampler may then be behind the loader's count, or still have an
    # epoch that was set for an earlier pass. Unless the user has called `seek`, the count is right.
    is_behind = loader.iteration > epochs.upcoming.epoch and (
        is_skipping or not epochs.set_epoch_numbers
    )
    is_stale = is_skipping and epochs.is_set and not epochs.set_epoch_numbers
    if (is_behind or is_stale) and epochs.pending_seek_epoch is None:
        epochs.go_to(loader.iteration)
    if start.is_shortened_by_seek and not len(loader):
        # Accelerate does not count an empty pass, so it would ask for this epoch for ever.
        loader.iteration += 1
    # The ranks must agree on one order, even when Accelerate has no generator to synchronise.
    if is_sharding and loader.synchronized_generator is None:
        start.shared_seed = torch.initial_seed()
