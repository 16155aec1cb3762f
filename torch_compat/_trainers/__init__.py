"""What each training stack would get wrong in silence, put right or refused as a pass starts.

A stack shows itself to a sampler only through the call stack. That is read here alone, once for
each pass.
"""

import sys

from torch_compat._trainers import accelerate, ignite, lightning, torchdata, transformers
from torch_compat._trainers.callers import Callers, PassStart

__all__ = ["PassStart", "meet_trainers"]


def meet_trainers(start: PassStart) -> None:
    callers = Callers(sys._getframe(1))
    # torchdata comes last, as it judges the epoch that the others have settled.
    for stack in lightning, ignite, accelerate, transformers, torchdata:
        with callers.recognising(stack.__name__.rpartition(".")[2]):
            stack.meet(callers, start)
