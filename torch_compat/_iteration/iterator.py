"""The iterator of a sampler, which runs Python code once for a block of indices, not for each.

It is an `itertools.chain` over the blocks that a `Pass` computes. The pass begins when the first
item is asked for, and not in `iter()`, which a loader may call without reading anything.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol, cast

from torch_compat._iteration.batching import Batching
from torch_compat._iteration.passes import Pass
from torch_compat._sampler_state.state import State


class PassOwner(Protocol):
    """What an iterator needs of its sampler. `PassLifecycle` implements it."""

    def _begin_pass(self, batching: Batching | None, state: State | None) -> Pass: ...
    def _preview_pass(self, batching: Batching | None) -> Pass: ...
    def _refresh_endless_pass(self, current: Pass) -> Pass: ...
    def _finish_pass(self, current: Pass) -> None: ...
    def _save_pass(self, current: Pass) -> State: ...


class _Refiller:
    """Computes the next block whenever the last has run out. It may be interrupted and retried.

    Attributes:
        current: The pass that is being read, or None if it has not begun.
        ready: Holds the next block until the chain takes it. A None in it ends the chain.
        is_exhausted: Whether the chain has been told to end, after which it cannot restart.
    """

    def __init__(self, sampler: PassOwner, batching: Batching | None) -> None:
        self.sampler, self.batching = sampler, batching
        self.current: Pass | None = None
        self.ready: list[Iterator[Any] | None] = []
        self.is_exhausted = False

    def begin(self, state: State | None) -> Pass:
        """Begin a pass, from `state` if there is one, and drop the rest of any earlier block."""
        earlier = self.current
        self.current = self.sampler._begin_pass(self.batching, state)
        self.current.iterator = weakref.ref(self)
        if earlier:
            earlier.discard_unread()
        return self.current

    def refill(self, _: None) -> NoReturn:
        """Put the next block in `ready`, then raise `StopIteration` as an empty iterator does."""
        current = self.current or self.begin(state=None)
        block = None
        if current.is_endless:
            current = self.current = self.sampler._refresh_endless_pass(current)
            block = current.next_block(current.units_remaining())
        elif remaining := current.units_remaining():
            # A loop that takes exactly len() units never asks for another. So the last unit gets a
            # block of its own, and the pass is finished as soon as that block is requested.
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
    def for_sampler(cls, sampler: PassOwner, batching: Batching | None) -> "SamplerIterator":
        """Return an iterator over the sampler's next pass, in batches if `batching` is given."""
        # The chain alternates between two kinds of iterator: an empty one whose `next` computes a
        # block, and then that block. A chain ends for good if the source of its iterators raises,
        # but not if one of those iterators does. So the work is done inside an iterator, and the
        # pass can continue after an error or Ctrl-C.
        refiller = _Refiller(sampler, batching)
        refills = itertools.repeat(map(refiller.refill, itertools.repeat(None)))
        blocks = iter(refiller.ready.pop, None)
        alternating: Any = map(next, itertools.cycle([refills, blocks]))
        iterator = cast("SamplerIterator", cls.from_iterable(alternating))
        iterator._refiller = refiller
        return iterator

    def state_dict(self) -> State:
        """Return the state of this pass, as plain Python values."""
        refiller = self._refiller
        return refiller.sampler._save_pass(
            refiller.current or refiller.sampler._preview_pass(refiller.batching)
        )

    def load_state_dict(self, state: State) -> None:
        """Continue from `state`, with any number of ranks and any batch size.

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
