"""StatefulDataLoader saves ahead of its workers, and skips batches where it finds no state."""

import itertools
import warnings

from torch_compat._trainers.callers import Callers, PassStart

_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
_WITH_WORKERS = "_StatefulMultiProcessingDataLoaderIter.__init__"
_WITHOUT_WORKERS = "_StatefulSingleProcessDataLoaderIter.__init__"
_HIDDEN = (
    "A wrapper such as torch's BatchSampler hides the sampler's state, so StatefulDataLoader "
    "resumes by skipping items. "
)


def meet(callers: Callers, start: PassStart) -> None:
    if start.saves_its_data and callers.find(_LOADER, _WITH_WORKERS) is not None:
        raise RuntimeError(
            "with workers, StatefulDataLoader saves the sampler some batches early, and would lose "
            "the latest priorities: use num_workers=0, or a DataLoader with seek and .priorities"
        )
    if start.is_loading or not start.is_random:
        return
    reader = callers.find(_LOADER, "_StatefulBaseDataLoaderIter._next_index")
    source = None if reader is None else reader._sampler_iter
    batches = "torchdata.stateful_dataloader.sampler", "_BatchSamplerIterator.load_state_dict"
    if isinstance(source, itertools.islice) or callers.find(*batches) is not None:
        saved = callers.find(_LOADER, _WITH_WORKERS, _WITHOUT_WORKERS, variable="next_iter_state")
        start.is_discarded = saved is not None and saved["_iterator_finished"]
        _check_skipping(start)
        return
    is_hidden = not hasattr(getattr(source, "sampler_iter", source), "state_dict")
    if reader is not None and is_hidden and start.is_seeded and start.epochs.upcoming.repeat:
        warnings.warn(
            _HIDDEN + "This is a further pass over one epoch, which it could not resume: call "
            "set_epoch before each pass, or use sampler.batched().",
            stacklevel=1,
        )


def _check_skipping(start: PassStart) -> None:
    epochs = start.epochs
    is_trainers_first = start.trainer_calls and epochs.requests == (0,) * start.trainer_calls
    knows_epoch = epochs.is_sought or (epochs.is_set and not is_trainers_first)
    if start.is_seeded and not knows_epoch:
        raise RuntimeError(
            _HIDDEN + "It would skip them in the wrong epoch: call sampler.seek(epoch, 0) first, "
            "or save with sampler.batched()."
        )
    if not (start.is_seeded or start.is_discarded):
        warnings.warn(
            _HIDDEN + "Unless the generator is as it was when the epoch began, items will repeat: "
            "use sampler.batched(), or seed=.",
            stacklevel=1,
        )
