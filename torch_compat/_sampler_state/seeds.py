"""Drawing a sampler's seed from a torch generator, and saving that generator's state."""

import base64
from collections.abc import Callable
from typing import Any

import jax
import torch

from torch_compat._bridge.dlpack import draw_key

SeedLike = int | jax.Array
SeedSource = Callable[[torch.Generator | None], int]
"""Either `draw_seed` or `peek_seed`."""


def draw_seed(generator: torch.Generator | None) -> int:
    """Return a 64-bit seed from `generator`, or from torch's global generator if it is None."""
    high, low = draw_key(generator).tolist()
    return (high << 32) | low


def peek_seed(generator: torch.Generator | None) -> int:
    """Return the seed that `draw_seed` would give, without advancing the generator."""
    return draw_seed((generator or torch.default_generator).clone_state())


def save_generator(generator: torch.Generator | None) -> dict[str, Any]:
    """Return the state of a sampler's own generator. The program saves the global one itself."""
    if generator is None:
        return {}
    state = base64.b64encode(generator.get_state().numpy().data).decode()
    return {"device": generator.device.type, "seed": generator.initial_seed(), "state": state}


def restore_generator(generator: torch.Generator | None, saved: dict[str, Any]) -> None:
    """Restore what `save_generator` returned, if the device type and initial seed still match.

    Another seed means that the program has reseeded the generator, for instance for the coming
    epoch, and that choice is kept.
    """
    seeded_as = saved.get("device"), saved.get("seed")
    if generator is not None and seeded_as == (generator.device.type, generator.initial_seed()):
        state = bytearray(base64.b64decode(saved["state"]))
        generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
