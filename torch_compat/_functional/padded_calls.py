"""Calling JAX in a few fixed shapes, so that tensors of new sizes seldom need a compilation."""

import contextlib
import math
from collections.abc import Callable

import torch
from jax import Array
from torch import Tensor

from jaxsample._interop import AnyArray, draw_weighted, padded_size
from torch_compat import _tuning
from torch_compat._bridge.dispatch import is_plain_call
from torch_compat._bridge.dlpack import copy_into, start_jax, to_host, to_torch
from torch_compat._functional.host_draws import require_drawable_shape, require_valid


def draw_in_tiles(
    input: Tensor, key: Tensor, count: int, is_distinct: bool, allow_short: bool
) -> Tensor:
    """Like `draw_on_host`, but in JAX, which gets the rows a fixed number at a time.

    Rows are padded with zero weights, and extra draws are made and dropped. Neither changes the
    distribution, because the first draws without replacement do not depend on the later ones.
    """
    require_drawable_shape(input, count if is_distinct else 1)
    size = input.shape[-1]
    rows = input.reshape(-1, size)
    width = size if size <= _tuning.MAX_UNPADDED_ROW_LENGTH else padded_size(size)
    draws = min(padded_size(count), width) if is_distinct else padded_size(count)
    height = min(
        padded_size(len(rows)), max(1, _tuning.TILE_SIZE // padded_size(max(width, draws)))
    )

    def draw_from_tile(key: Array, tile: AnyArray) -> Array:
        # A check would wait for the tile. Instead, the indices are tested after the last tile.
        replace = not is_distinct
        return draw_weighted("multinomial", key, tile, (draws,), replace, check=False)

    def start_tile(number: int) -> Array:
        tile_key = key.new_tensor([high, (low + number) % 2**32], dtype=torch.uint32)
        return start_jax(draw_from_tile, tile_key, _padded_tile(tiles[number], height, width))[0]

    (high, low), tiles = key.tolist(), rows.split(height)
    indices = input.new_empty((*input.shape[:-1], count), dtype=torch.int64)
    upcoming = start_tile(0)
    for number, tile_indices in enumerate(indices.view(-1, count).split(height)):
        current = upcoming
        if number + 1 < len(tiles):  # JAX then has work while this tile's result is copied
            upcoming = start_tile(number + 1)
        drawn = to_torch(current, copy=False)
        # JAX puts draws with replacement on the first axis, and torch puts them on the last.
        copy_into(tile_indices, (drawn if is_distinct else drawn.T)[: len(tile_indices), :count])
    # A row that is bad, or has too few non-zero weights, gives an index that is out of range.
    needed = count if is_distinct and not allow_short else 1
    is_complete = to_host(indices[..., needed - 1]).max(initial=0) < size
    if not is_complete:
        require_valid(input, needed)
    assert is_complete
    return indices


def _padded_tile(tile: Tensor, height: int, width: int) -> Tensor:
    """The tile with zero weights after each row, and rows of ones after the last."""
    if tile.shape == (height, width):
        return tile
    row_count, size = tile.shape
    padded = tile.new_empty(height, width)
    copy_into(padded[:row_count, :size], tile)
    copy_into(padded[:row_count, size:], tile.new_zeros(()))
    copy_into(padded[row_count:], tile.new_ones(()))
    return padded


def step_padded(
    step: Callable[..., Tensor], states: Tensor, actions: Tensor | None, where: Tensor | None
) -> Tensor:
    """Return `step(states, actions, where)`, computed on a padded vector of chains.

    The padding repeats the last chain, so it brings no fault of its own.
    """

    def padded(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        flat = values.expand(shape).reshape(-1)
        result = flat.new_empty(padded_size(count))
        copy_into(result[:count], flat)
        copy_into(result[count:], flat[-1:])
        return result

    if not is_plain_call(states, actions, where):  # torch would trace the padding
        return step(states, actions, where)
    with contextlib.suppress(RuntimeError, ValueError):
        shape = shape_of_chains(states, actions)
        if count := math.prod(shape):
            successors = step(*map(padded, (states, actions, where)))
            return copy_into(successors.new_empty(shape), successors[:count].view(shape))
    # Bad input fails again here, with shapes and positions as the caller knows them.
    return step(states, actions, where)


def shape_of_chains(states: Tensor, actions: Tensor | None) -> torch.Size:
    return states.shape if actions is None else torch.broadcast_shapes(states.shape, actions.shape)
