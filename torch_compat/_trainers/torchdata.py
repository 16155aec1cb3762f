"""Workarounds for torchdata's `StatefulDataLoader`.

With workers, it records a sampler's state when it prefetches a batch, so the state misses any later
change of priorities. If a wrapper hides the state from it, it resumes by starting a new pass and
skipping the items already read. That is right only if the new pass has the interrupted one's order.
"""

import itertools
import warnings

from torch_compat._trainers.call_stack import Callers, PassStart

_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
_WITH_WORKERS = "_StatefulMultiProcessingDataLoaderIter.__init__"
_WITHOUT_WORKERS = "_StatefulSingleProcessDataLoaderIter.__init__"
_HIDDEN_STATE_MESSAGE = (
    "A wrapper such as torch's BatchSampler hides the sampler's state, so StatefulDataLoader "
    "resumes by skipping items. "
)


def adjust_pass(callers: Callers, start: PassStart) -> None:
    if start.saves_priorities and callers.find(_LOADER, _WITH_WORKERS) is not None:
        raise RuntimeError(
            "with workers, StatefulDataLoader saves the sampler some batches early, and would lose "
            "the latest priorities: use num_workers=0, or a DataLoader with seek and .priorities"
        )
    if start.is_loading or not start.is_random:
        return
    loader_iter = callers.find(_LOADER, "_StatefulBaseDataLoaderIter._next_index")
    index_iter = None if loader_iter is None else loader_iter._sampler_iter
    load_batch_state = (
        "torchdata.stateful_dataloader.sampler",
        "_BatchSamplerIterator.load_state_dict",
    )
    # The loader skips batches with `islice`, and its batch sampler skips items as it loads a state.
    if isinstance(index_iter, itertools.islice) or callers.find(*load_batch_state) is not None:
        saved = callers.find(_LOADER, _WITH_WORKERS, _WITHOUT_WORKERS, variable="next_iter_state")
        start.is_discarded = saved is not None and saved["_iterator_finished"]
        _check_resume_by_skipping(start)
        return
    # Nothing is being resumed, but a state that is saved during this pass might not be resumable.
    is_hidden = not hasattr(getattr(index_iter, "sampler_iter", index_iter), "state_dict")
    if loader_iter is not None and is_hidden and start.is_seeded and start.epochs.upcoming.repeat:
        warnings.warn(
            _HIDDEN_STATE_MESSAGE
            + "This is a further pass over one epoch, which it could not resume: call "
            "set_epoch before each pass, or use sampler.batched().",
            stacklevel=1,
        )


def _check_resume_by_skipping(start: PassStart) -> None:
    """Raise or warn if this pass may not have the order of the pass that was interrupted."""
    epochs = start.epochs
    # A framework's own count restarts at 0 in a new process, so it does not identify the epoch.
    is_trainers_initial_count = (
        start.trainer_calls and epochs.set_epoch_numbers == (0,) * start.trainer_calls
    )
    knows_epoch = epochs.starts_at_seek or (epochs.is_set and not is_trainers_initial_count)
    if start.is_seeded and not knows_epoch:
        raise RuntimeError(
            _HIDDEN_STATE_MESSAGE
            + "It would skip them in the wrong epoch: call sampler.seek(epoch, 0) first, "
            "or save with sampler.batched()."
        )
    if not (start.is_seeded or start.is_discarded):
        warnings.warn(
            _HIDDEN_STATE_MESSAGE
            + "Unless the generator is as it was when the epoch began, items will repeat: "
            "use sampler.batched(), or seed=.",
            stacklevel=1,
        )
