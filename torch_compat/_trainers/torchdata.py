"""StatefulDataLoader saves ahead of its workers, and skips batches where it finds no state."""

import itertools
import warnings

from torch_compat._trainers.callers import Callers, PassStart

_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
_WITH_WORKERS = "_StatefulMultiProcessingDataLoaderIter.__init__"
_WITHOUT_WORKERS = "_StatefulSingleProcessDataLoaderIter.__init__"


def meet(callers: Callers, start: PassStart) -> None:
    if start.saves_its_data and callers.find(_LOADER, _WITH_WORKERS) is not None:
        raise RuntimeError(
            "with workers, StatefulDataLoader saves the sampler some batches early, and would lose "
            "the latest priorities: use num_workers=0, or a DataLoader with seek and .priorities"
        )
    if start.is_loading or not start.is_random or not _is_skipping(callers):
        return
    saved = callers.find(_LOADER, _WITH_WORKERS, _WITHOUT_WORKERS, variable="next_iter_state")
    start.is_discarded = saved is not None and saved["_iterator_finished"]
    cause = (
        "StatefulDataLoader is resuming by skipping items, because a wrapper such as torch's "
        "BatchSampler hides the sampler's state. "
    )
    epochs = start.epochs
    has_only_the_trainers_count = (
        start.trainer_calls and epochs.requests == (0,) * start.trainer_calls
    )
    if not (start.is_seeded or start.is_discarded):
        warnings.warn(
            cause + "Unless its generator is as it was when the epoch began, items will repeat: "
            "use sampler.batched(), or seed=.",
            stacklevel=1,
        )
    elif (
        start.is_seeded
        and not epochs.is_sought
        and (not epochs.is_set or has_only_the_trainers_count)
    ):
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
