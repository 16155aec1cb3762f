"""Accelerate deals batches out itself, and its `set_epoch` does not reach every sampler."""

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
    if loader is None or start.epochs.is_resuming:
        return
    is_skipping = callers.find(_MODULE, "SkipBatchSampler.__iter__") is not None
    if is_skipping and start.epochs.is_set and not start.epochs.asked:
        start.epochs.go_to(loader.iteration)  # the skipping wrapper hides us from `set_epoch`
    start.follow_highest_epoch(loader.iteration)
