"""Finding a stack's objects on the call stack."""

import contextlib
import dataclasses
import importlib
import operator
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch_compat._addressing.epochs import Epochs


@dataclasses.dataclass(kw_only=True)
class PassStart:
    """A pass that is about to start. A stack may move its `epochs`, and set the later fields."""

    epochs: Epochs
    replicas: int
    is_seeded: bool
    is_random: bool
    saves_its_data: bool
    is_loading: bool

    trainer_calls: int = 0  # how many of the last `set_epoch` calls were a trainer's own count
    shared_seed: int | None = None  # what the trainer would give to torch's `RandomSampler`
    needs_lists: bool = False  # the trainer cannot handle tensor batches
    state_is_stale: bool = False  # the trainer has left the epoch of the state being loaded
    is_discarded: bool = False  # the loader will read past all of it, and start another

    def overrule_count(self, trainer_calls: int) -> None:
        """A trainer's own count of passes gives way to the user's `set_epoch` or `seek`."""
        epochs, self.trainer_calls = self.epochs, trainer_calls
        by_user = epochs.requests[:-trainer_calls]
        resumed = epochs.renumbering[1] if epochs.renumbering else epochs.resume_epoch or 0
        # The HF Trainer passes its own count in the user's place, so that too may have restarted.
        if by_user and (by_user[-1] != epochs.requests[-1] or by_user[-1] >= resumed):
            epochs.go_to(by_user[-1])
        elif not by_user and epochs.resume_epoch is not None:
            epochs.go_to(epochs.resume_epoch)

    @property
    def is_shortened(self) -> bool:
        """Whether `seek` has made `len` less than a whole epoch."""
        epochs = self.epochs
        return epochs.is_sought and epochs.upcoming.consumed > 0 and not epochs.is_endless


class Callers:
    """The frames from `innermost` outwards. If one of them kept this, all would leak."""

    def __init__(self, innermost: FrameType) -> None:
        self._frames = {
            (frame.f_globals.get("__name__", ""), frame.f_code.co_qualname): frame
            for frame, _ in traceback.walk_stack(innermost)
        }
        self._packages = {module.partition(".")[0] for module, _ in self._frames}

    def find(self, module: str, *methods: str, variable: str = "self") -> Any:
        """The object that is running one of these methods, or None.

        Raises:
            AttributeError, ImportError, KeyError: The package is calling, but has changed.
        """
        if module.partition(".")[0] not in self._packages:
            return None
        for method in methods:
            if frame := self._frames.get((module, method)):
                return frame.f_locals[variable]
            operator.attrgetter(method)(importlib.import_module(module))
        return None

    @contextlib.contextmanager
    def recognising(self, stack: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, ImportError, KeyError) as error:
            warnings.warn(
                f"torch_compat does not recognise this version of {stack} ({error!r}), so it "
                "cannot check how the sampler is sharded and resumed. Call the sampler's set_epoch "
                "yourself before each epoch's loader starts.",
                stacklevel=1,
            )
