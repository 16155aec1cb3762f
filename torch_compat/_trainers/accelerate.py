"""Accelerate deals batches out itself, and its `set_epoch` does not reach every sampler."""

import torch

from torch_compat._trainers.callers import Callers, PassStart

_MODULE = "accelerate.data_loader"


def meet(callers: Callers, start: PassStart) -> None:
    dealer = callers.find(
        _MODULE, "BatchSamplerShard._iter_with_no_split", "BatchSamplerShard._iter_with_split"
    )
    dispatcher = callers.find(_MODULE, "DataLoaderDispatcher.__iter__")
    is_dealing = dealer is not None and dealer.num_processes > 1
    if start.replicas > 1 and (is_dealing or dispatcher is not None):
        raise RuntimeError(
            "Accelerate deals batches out to the ranks itself, so a sharded sampler would lose "
            "most of its data: give it the global sampler, without .shard()"
        )
    start.needs_lists = dealer is not None  # it pads a short batch by adding lists

    loader = callers.find(_MODULE, "DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")
    if loader is None:
        return
    epochs, is_resuming = start.epochs, start.epochs.resume_epoch is not None
    is_skipping = callers.find(_MODULE, "SkipBatchSampler.__iter__") is not None
    start.overrule_count(1 + (dispatcher is None and hasattr(loader.batch_sampler, "set_epoch")))
    # `set_epoch` does not get through the wrapper that skips batches, nor to tensor batches.
    is_behind = loader.iteration > epochs.upcoming.epoch and (is_skipping or not epochs.requests)
    is_stale = is_skipping and epochs.is_set and not epochs.requests
    if (is_behind or is_stale) and not is_resuming:
        epochs.go_to(loader.iteration)
    if start.is_shortened and not len(loader):
        loader.iteration += 1  # it does not count an empty pass, and would ask for it for ever
    if is_dealing and loader.synchronized_generator is None:
        start.shared_seed = torch.initial_seed()
