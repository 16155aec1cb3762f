"""The iterator of a sampler, which runs no Python code for an index."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol, cast

from torch_compat._addressing.state import State
from torch_compat._reading.batching import Batching
from torch_compat._reading.passes import Pass


class Owner(Protocol):
    """What an iterator needs of its sampler."""

    def _begin_pass(self, batching: Batching | None, state: State | None) -> Pass: ...
    def _preview_pass(self, batching: Batching | None) -> Pass: ...
    def _renew_pass(self, current: Pass) -> Pass: ...
    def _finish_pass(self, current: Pass) -> None: ...
    def _save_pass(self, current: Pass) -> State: ...


class _Refiller:
    """Computes the next block whenever the last has run out. It may be interrupted and retried."""

    def __init__(self, sampler: Owner, batching: Batching | None) -> None:
        self.sampler, self.batching = sampler, batching
        self.current: Pass | None = None
        self.ready: list[Iterator[Any] | None] = []
        self.is_exhausted = False

    def begin(self, state: State | None) -> Pass:
        earlier, self.current = self.current, self.sampler._begin_pass(self.batching, state)
        self.current.iterator = weakref.ref(self)
        if earlier:
            earlier.discard_unread()
        return self.current

    def refill(self, _: None) -> NoReturn:
        current = self.current or self.begin(None)
        block = None
        if current.is_endless:
            current = self.current = self.sampler._renew_pass(current)
            block = current.next_block(current.remaining())
        elif remaining := current.remaining():
            # The last unit comes alone and finishes the pass: a loop over len() asks for no more.
            block = current.next_block(remaining - 1)
            if remaining == 1:
                self.sampler._finish_pass(current)
        else:
            self.is_exhausted = True
        self.ready[:] = [block]
        raise StopIteration


class SamplerIterator(itertools.chain):
    """An iterator over one pass, whose state can be saved and loaded."""

    _refiller: _Refiller

    @classmethod
    def over(cls, sampler: Owner, batching: Batching | None) -> "SamplerIterator":
        # The chain reads by turns an empty iterator that computes a block, and then that block.
        # A chain ends for good if the source of its iterators raises, but not if one of them
        # does. So the work is done inside an iterator, and an error or Ctrl-C loses nothing.
        refiller = _Refiller(sampler, batching)
        refills = itertools.repeat(map(refiller.refill, itertools.repeat(None)))
        blocks = iter(refiller.ready.pop, None)
        turns: Any = map(next, itertools.cycle([refills, blocks]))
        iterator = cast("SamplerIterator", cls.from_iterable(turns))
        iterator._refiller = refiller
        return iterator

    def state_dict(self) -> State:
        """Where this pass stands, as plain Python values."""
        refiller = self._refiller
        return refiller.sampler._save_pass(
            refiller.current or refiller.sampler._preview_pass(refiller.batching)
        )

    def load_state_dict(self, state: State) -> None:
        """Go on from `state`, with any number of ranks and any batch size.

        A damaged state, or one from another configuration, raises a `ValueError` that names the
        field, and changes nothing.
        """
        if self._refiller.is_exhausted:
            raise RuntimeError("this iterator is exhausted: load the state into a new one")
        if state is None:
            raise ValueError("a sampler state is a dict, got None")
        self._refiller.begin(state)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an iterator does not pickle: save its state_dict(), or pickle the sampler")
