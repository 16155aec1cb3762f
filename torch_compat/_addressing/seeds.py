"""Seeds that the user chose, and seeds drawn from a torch generator."""

import base64
from collections.abc import Callable
from typing import Any

import jax
import torch

from torch_compat._bridge.dlpack import draw_key

SeedLike = int | jax.Array
Draw = Callable[[torch.Generator | None], int]


def draw(generator: torch.Generator | None) -> int:
    high, low = draw_key(generator).tolist()
    return high << 32 | low


def peek(generator: torch.Generator | None) -> int:
    """The seed that `draw` would give, without advancing the generator."""
    return draw((generator or torch.default_generator).clone_state())


def save_generator(generator: torch.Generator | None) -> dict[str, Any]:
    """A sampler's own generator. The global one is the program's to save."""
    if generator is None:
        return {}
    state = base64.b64encode(generator.get_state().numpy().data).decode()
    return {"device": generator.device.type, "seed": generator.initial_seed(), "state": state}


def restore_generator(generator: torch.Generator | None, saved: dict[str, Any]) -> None:
    """Leaves alone a generator that the program has seeded anew, as for the coming epoch."""
    seeded_as = saved.get("device"), saved.get("seed")
    if generator is not None and seeded_as == (generator.device.type, generator.initial_seed()):
        state = bytearray(base64.b64decode(saved["state"]))
        generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
