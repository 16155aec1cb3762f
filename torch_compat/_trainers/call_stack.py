"""What the workarounds share: the pass that is starting, and a search of the call stack."""

import contextlib
import dataclasses
import importlib
import operator
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch_compat._sampler_state.epochs import Epochs


@dataclasses.dataclass(kw_only=True)
class PassStart:
    """A pass that is about to start, as the sampler describes it to the workarounds.

    A workaround may change `epochs`, and may set the fields that have defaults.

    Attributes:
        epochs: The sampler's own record of where its next pass starts.
        replicas: The number of ranks over which the sampler is sharded, or 1.
        is_seeded: Whether the sampler has a fixed seed, rather than drawing one for each pass.
        is_random: Whether its order is random.
        saves_priorities: Whether its saved state includes its priorities.
        is_loading: Whether this pass is being restored from a saved state.
        trainer_calls: How many of the latest `set_epoch` calls the framework made by itself, from
            its own count of passes.
        shared_seed: The seed that the framework would give torch's `RandomSampler` on every rank.
        needs_lists: Whether batches must be lists, because the framework cannot handle tensors.
        state_is_stale: Whether the framework has moved past the epoch of the state being loaded.
        is_discarded: Whether the loader will skip this whole pass, and then start another.
    """

    epochs: Epochs
    replicas: int
    is_seeded: bool
    is_random: bool
    saves_priorities: bool
    is_loading: bool

    trainer_calls: int = 0
    shared_seed: int | None = None
    needs_lists: bool = False
    state_is_stale: bool = False
    is_discarded: bool = False

    def prefer_user_epoch(self, trainer_calls: int) -> None:
        """Return to the epoch that the user chose with `set_epoch` or `seek`, if there is one.

        Fabric and Accelerate call `set_epoch` with their own count of passes just before a pass
        starts, which overwrites the user's choice. `trainer_calls` is how many calls that makes.
        """
        epochs, self.trainer_calls = self.epochs, trainer_calls
        user_requests = epochs.set_epoch_numbers[:-trainer_calls]
        resumed_epoch = (
            epochs.renumbering.epoch if epochs.renumbering else (epochs.pending_seek_epoch or 0)
        )
        # The HF Trainer calls `set_epoch` as a user would, but with a count that may also have
        # restarted. So a number is ignored if it equals the framework's and precedes the resumed
        # epoch.
        if user_requests and (
            user_requests[-1] != epochs.set_epoch_numbers[-1] or user_requests[-1] >= resumed_epoch
        ):
            epochs.go_to(user_requests[-1])
        elif not user_requests and epochs.pending_seek_epoch is not None:
            epochs.go_to(epochs.pending_seek_epoch)

    @property
    def is_shortened_by_seek(self) -> bool:
        """Whether a `seek` into the middle of an epoch has made the sampler's `len` shorter."""
        epochs = self.epochs
        return epochs.starts_at_seek and epochs.upcoming.consumed > 0 and not epochs.is_endless


class Callers:
    """The call stack from the frame `innermost` outwards, indexed by module and qualified name.

    None of those frames may hold this object. That would be a reference cycle, which would keep all
    the frames and their local variables alive.
    """

    def __init__(self, innermost: FrameType) -> None:
        self._frames = {
            (frame.f_globals.get("__name__", ""), frame.f_code.co_qualname): frame
            for frame, _ in traceback.walk_stack(innermost)
        }
        self._packages = {module.partition(".")[0] for module, _ in self._frames}

    def find(self, module: str, *methods: str, variable: str = "self") -> Any:
        """The `self` of the first of `methods` that is on the call stack, or None if none is.

        Args:
            module: The module that defines the methods.
            methods: Qualified names, such as "Trainer.train".
            variable: The local variable to return, if it is not `self`.

        Raises:
            AttributeError, ImportError, KeyError: The module's package is on the call stack, but
                this version of it lacks the method, the module or the variable.
        """
        if module.partition(".")[0] not in self._packages:
            return None
        for method in methods:
            if frame := self._frames.get((module, method)):
                return frame.f_locals[variable]
            # This raises if the method does not exist, so that a renamed method is noticed.
            operator.attrgetter(method)(importlib.import_module(module))
        return None

    @contextlib.contextmanager
    def warn_if_unrecognised(self, framework: str) -> Iterator[None]:
        """Turn the errors that come from a change in the framework's internals into a warning."""
        try:
            yield
        except (AttributeError, ImportError, KeyError) as error:
            warnings.warn(
                f"torch_compat does not recognise this version of {framework} ({error!r}), so it "
                "cannot check how the sampler is sharded and resumed. Call the sampler's set_epoch "
                "yourself before each epoch's loader starts.",
                stacklevel=1,
            )
