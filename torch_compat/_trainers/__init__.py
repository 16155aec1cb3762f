"""Recognising the ways in which training stacks would lose or repeat data in silence."""

import sys
import traceback
from typing import Any

import torch.distributed as dist

_ACCELERATE = ("accelerate.",)
_STATEFUL_WORKERS = "_StatefulMultiProcessingDataLoaderIter."
_LIGHTNING = ("lightning.", "pytorch_lightning.")


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def group_place(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    """The arguments, with those left out taken from the default process group."""
    if None in (num_replicas, rank) and not (dist.is_available() and dist.is_initialized()):
        raise ValueError("pass num_replicas and rank, or call init_process_group first")
    return (
        dist.get_world_size() if num_replicas is None else num_replicas,
        dist.get_rank() if rank is None else rank,
    )


def refuse_second_sharding() -> None:
    if _caller(_ACCELERATE, "BatchSamplerShard.", "DataLoaderDispatcher.") is not None:
        raise RuntimeError(
            "Accelerate deals batches out to the ranks itself, so a sharded sampler would lose "
            "most of its data: give it the global sampler, without .shard()"
        )


def accelerate_is_dealing() -> bool:
    return _caller(_ACCELERATE, "BatchSamplerShard.") is not None


def on_first_batch() -> bool:
    """Whether a loader that has not yet given out a batch is reading the sampler."""
    iterators = "_BaseDataLoaderIter.", "_MultiProcessingDataLoaderIter.", _STATEFUL_WORKERS
    return getattr(_caller(("torch.", "torchdata."), *iterators), "_num_yielded", None) == 0


def refuse_stale_snapshots() -> None:
    if _caller(("torchdata.",), _STATEFUL_WORKERS) is not None:
        raise RuntimeError(
            "with workers, StatefulDataLoader saves the sampler some batches early, and would lose "
            "the latest priorities: use num_workers=0, or a DataLoader with seek and .priorities"
        )


def epoch_lightning_will_set() -> int | None:
    """Lightning starts a loader, and so its workers' prefetching, before it calls `set_epoch`."""
    if (loop := _caller(_LIGHTNING, "_FitLoop.setup_data")) is None:
        return None
    epochs = loop.epoch_progress.current
    return epochs.started if loop.epoch_loop.batch_progress.is_last_batch else epochs.processed


def epoch_accelerate_meant_to_set() -> int | None:
    """Accelerate's `set_epoch` does not reach through the wrapper that skips batches on resume."""
    if _caller(_ACCELERATE, "SkipBatchSampler.") is None:
        return None
    loader = _caller(_ACCELERATE, "DataLoaderShard.", "DataLoaderDispatcher.")
    return None if loader is None else loader.iteration


def _caller(packages: tuple[str, ...], *methods: str) -> Any:
    """The object whose method is calling us. No stack shows itself to a sampler in another way."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        in_package = frame.f_globals.get("__name__", "").startswith(packages)
        if in_package and frame.f_code.co_qualname.startswith(methods):
            return frame.f_locals.get("self")
    return None
