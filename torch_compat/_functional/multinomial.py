"""`torch.multinomial`, exactly."""

import math
from typing import Any

import torch
from jax import Array
from torch import Tensor

from jaxsample._interop import AnyArray, draw_weighted, must_avoid_repeats, read_count
from torch_compat._bridge.dlpack import as_tensor, call_jax, draw_key
from torch_compat._bridge.errors import SamplingError, as_sampling_errors
from torch_compat._bridge.runtime import can_compute
from torch_compat._functional.host_draws import draw_on_host
from torch_compat._tuning import MAX_HOST_DRAW_SIZE


def multinomial(
    input: torch.Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
    out: torch.Tensor | None = None,
    allow_short: bool = False,
) -> torch.Tensor:
    """Draw `num_samples` indices from each row of weights, as `torch.multinomial` does.

    It works under `torch.vmap` and `torch.compile`, and in a forked worker.

    Args:
        input: Rows of any batch shape and real dtype, with up to 2**31 - 1 categories.
        num_samples: Draws from each row.
        replacement: Whether an index may come again.
        generator: The source of randomness; by default, torch's global generator.
        out: An int64 tensor to resize and write into.
        allow_short: Without replacement, fill up a row that has too few non-zero weights with
            distinct indices of zero weight, as torch does and as beam sampling needs.

    Returns:
        int64 indices of shape `[*batch, num_samples]`, on the input's device.

    Raises:
        SamplingError: The weights are bad, or too few of them are non-zero.

    Examples:
        >>> tc.multinomial(torch.tensor([[0.0, 2.0], [5.0, 0.0]]), 1)
        tensor([[1],
                [0]])
    """
    if out is not None and out.dtype != torch.int64:
        raise SamplingError(f"out must be an int64 tensor, got {out.dtype}")
    weights = as_tensor(input).detach()
    indices = _draw(weights, draw_key(generator), num_samples, replacement, allow_short)
    return indices if out is None else out.resize_(indices.shape).copy_(indices)


@torch.library.custom_op("jaxsample::multinomial", mutates_args=())
def _draw(input: Tensor, key: Tensor, count: int, replacement: bool, allow_short: bool) -> Tensor:
    with as_sampling_errors():
        count = read_count(count, "num_samples", 1)
        is_distinct = must_avoid_repeats(count, replacement)
        rows = math.prod(input.shape[:-1])
        is_small = input.is_cpu and max(input.numel(), rows * count) <= MAX_HOST_DRAW_SIZE
        draw = draw_on_host if is_small or not can_compute() else _draw_in_jax
        indices = draw(input, key, count, is_distinct, allow_short)
    return _fill_up(indices, input) if allow_short and is_distinct else indices


def _draw_in_jax(
    input: Tensor, key: Tensor, count: int, is_distinct: bool, allow_short: bool
) -> Tensor:
    def draw(key: Array, weights: AnyArray) -> Array:
        replace = not is_distinct
        return draw_weighted("multinomial", key, weights, (count,), replace, True, allow_short)

    indices = call_jax(draw, key, input)
    return indices if is_distinct else indices.movedim(0, -1).contiguous()


def _fill_up(indices: Tensor, weights: Tensor) -> Tensor:
    """Give the slots after a row's last drawable item to its first items of zero weight."""
    is_zero = weights == 0
    drawable = weights.shape[-1] - is_zero.sum(-1, keepdim=True)
    nth_zero = torch.arange(1, indices.shape[-1] + 1, device=indices.device) - drawable
    if not (nth_zero > 0).any():
        return indices
    zeros = torch.searchsorted(is_zero.cumsum(-1).contiguous(), nth_zero.contiguous())
    return torch.where(nth_zero > 0, zeros, indices)


@_draw.register_fake
def _(input: Tensor, key: Tensor, count: int, replacement: bool, allow_short: bool) -> Tensor:
    return input.new_empty((*input.shape[:-1], count), dtype=torch.int64)


@_draw.register_vmap
def _(
    info: Any, axes: Any, input: Tensor, key: Tensor, count: int, replacement: bool, short: bool
) -> tuple[Tensor, int]:
    input_axis, key_axis = axes[:2]
    if key_axis is None:  # randomness="same"
        lanes = [_draw(lane, key, count, replacement, short) for lane in input.unbind(input_axis)]
        return torch.stack(lanes), 0
    key = key.select(key_axis, 0)  # rows and draws are independent already
    if input_axis is not None:
        return _draw(input.movedim(input_axis, 0), key, count, replacement, short), 0
    if replacement or count == 1:
        drawn = _draw(input, key, info.batch_size * count, True, short)
        return drawn.unflatten(-1, (info.batch_size, count)), input.ndim - 1
    return _draw(input.expand(info.batch_size, *input.shape), key, count, False, short), 0
