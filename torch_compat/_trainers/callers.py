"""Finding a stack's objects on the call stack."""

import contextlib
import dataclasses
import operator
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch_compat._addressing.epochs import Epochs


@dataclasses.dataclass
class PassStart:
    """A pass that is about to start. A stack may move its `epochs`, and set the last three."""

    epochs: Epochs
    replicas: int
    is_seeded: bool
    is_random: bool
    is_live: bool  # its data changes while it runs, and is part of its state
    is_loading: bool
    count_restarts: bool = False  # the trainer numbers epochs from 0 in each process
    needs_lists: bool = False  # the trainer cannot handle tensor batches
    state_is_stale: bool = False  # the trainer has left the epoch of the state being loaded

    def follow_highest_epoch(self, *others: int) -> None:
        """A trainer's own count must not undo an epoch that the user has just set."""
        self.count_restarts = True
        if (highest := max((*self.epochs.asked, *others), default=0)) > self.epochs.upcoming.epoch:
            self.epochs.go_to(highest)

    @property
    def is_shortened(self) -> bool:
        """Whether `seek` has made `len` less than a whole epoch."""
        sought = self.epochs.sought
        return bool(sought and sought.consumed and not self.epochs.is_endless)


class Callers:
    """The frames from `innermost` outwards. If one of them kept this, all would leak."""

    def __init__(self, innermost: FrameType) -> None:
        self._frames = {
            (frame.f_globals.get("__name__", ""), frame.f_code.co_qualname): frame
            for frame, _ in traceback.walk_stack(innermost)
        }
        self._packages = {module.partition(".")[0] for module, _ in self._frames}

    def find(self, module: str, *methods: str) -> Any:
        """The object that is running one of these methods, or None.

        Raises:
            AttributeError, KeyError: The package is calling, but no longer has the method.
        """
        if module.partition(".")[0] not in self._packages:
            return None
        for method in methods:
            if frame := self._frames.get((module, method)):
                return frame.f_locals["self"]
            operator.attrgetter(method)(sys.modules[module])
        return None

    @contextlib.contextmanager
    def recognising(self, stack: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError) as error:
            warnings.warn(
                f"torch_compat does not recognise this version of {stack} ({error!r}), so it "
                "cannot check how the sampler is sharded and resumed. Call the sampler's set_epoch "
                "yourself before each epoch's loader starts.",
                stacklevel=1,
            )
