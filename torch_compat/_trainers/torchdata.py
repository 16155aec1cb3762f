"""StatefulDataLoader saves ahead of its workers, and skips batches where it finds no state."""

import itertools
import warnings

from torch_compat._trainers.callers import Callers, PassStart

_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"


def meet(callers: Callers, start: PassStart) -> None:
    workers = "_StatefulMultiProcessingDataLoaderIter"
    if start.is_live and callers.find(_LOADER, f"{workers}.__init__") is not None:
        raise RuntimeError(
            "with workers, StatefulDataLoader saves the sampler some batches early, and would lose "
            "the latest priorities: use num_workers=0, or a DataLoader with seek and .priorities"
        )
    if start.is_loading or not start.is_random or not _is_skipping(callers):
        return
    cause = (
        "StatefulDataLoader is resuming by skipping items, because a wrapper such as torch's "
        "BatchSampler hides the sampler's state. "
    )
    epochs = start.epochs
    has_only_the_trainers_count = start.count_restarts and epochs.asked == (0,)
    if not start.is_seeded:
        warnings.warn(
            cause + "Unless its generator is as it was when the epoch began, items will repeat: "
            "use sampler.batched(), or seed=.",
            stacklevel=1,
        )
    elif not epochs.sought and (not epochs.is_set or has_only_the_trainers_count):
        raise RuntimeError(
            cause + "It would skip them in the wrong epoch: call sampler.seek(epoch, 0) first, "
            "or save with sampler.batched()."
        )


def _is_skipping(callers: Callers) -> bool:
    batches = "torchdata.stateful_dataloader.sampler", "_BatchSamplerIterator.load_state_dict"
    if callers.find(*batches) is not None:
        return True
    reader = callers.find(_LOADER, "_StatefulBaseDataLoaderIter._next_index")
    return reader is not None and isinstance(reader._sampler_iter, itertools.islice)
