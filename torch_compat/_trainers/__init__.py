"""Workarounds for training frameworks that would silently shard or resume a sampler wrongly.

Each framework has a module whose `adjust_pass` corrects a pass (one iteration over a sampler) as it
starts, or raises if it cannot. A sampler can learn which framework is calling it only from the call
stack. Only this package reads the call stack, and it does so once for each pass.
"""

import sys

from torch_compat._trainers import accelerate, ignite, lightning, torchdata, transformers
from torch_compat._trainers.call_stack import Callers, PassStart

__all__ = ["PassStart", "apply_trainer_workarounds"]


def apply_trainer_workarounds(start: PassStart) -> None:
    """Let the workarounds for each framework on the call stack update `start`, or raise."""
    callers = Callers(sys._getframe(1))  # leaves out this frame, which holds `callers`
    # The order matters. transformers reads what accelerate records, and torchdata checks the epoch
    # that the others have chosen.
    for framework in lightning, ignite, accelerate, transformers, torchdata:
        with callers.warn_if_unrecognised(framework.__name__.rpartition(".")[2]):
            framework.adjust_pass(callers, start)
