"""An exact replacement for `torch.multinomial`.

The draw is a torch custom op, so `torch.compile` does not trace into it and `torch.vmap` uses the
rule below. It draws on the host if that is quick for the input's shape or if JAX cannot run, and
otherwise in JAX.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from jaxsample._interop import must_avoid_repeats, read_count, read_flag
from torch_compat._bridge.dispatch import is_plain_call
from torch_compat._bridge.dlpack import as_tensor, draw_key_words
from torch_compat._bridge.errors import SamplingError, as_sampling_errors
from torch_compat._bridge.runtime import can_compute
from torch_compat._functional.host_draws import draw_on_host, suits_host
from torch_compat._functional.padded_calls import draw_in_tiles

if TYPE_CHECKING:
    from torch._functorch.autograd_function import VmapInfo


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
        replacement: Whether an index may be drawn more than once.
        generator: The source of randomness; by default, torch's generator for the input's device.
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
    key = draw_key_words(generator, weights.device)  # making them uint32 would slow a small draw
    draw = _draw if is_plain_call(weights, key) else _multinomial_op
    indices = draw(weights, key, num_samples, replacement, allow_short)
    return indices if out is None else out.resize_(indices.shape).copy_(indices)


def _draw(input: Tensor, key: Tensor, count: int, replacement: bool, allow_short: bool) -> Tensor:
    with as_sampling_errors():
        count = read_count(count, "num_samples", 1)
        is_distinct = must_avoid_repeats(count, read_flag(replacement, "replacement"))
        allow_short = read_flag(allow_short, "allow_short")
        if input.itemsize == 1 and input.is_floating_point():
            input = input.float()  # few operations take 8-bit floats, and some cannot hold a zero
        *batch_shape, size = input.shape or (0,)
        is_quick = input.is_cpu and suits_host(math.prod(batch_shape), size, count, is_distinct)
        draw = draw_on_host if is_quick or not can_compute() else draw_in_tiles
        indices = draw(input, key, count, is_distinct, allow_short)
    return _fill_short_rows(indices, input) if allow_short and is_distinct else indices


_multinomial_op = torch.library.custom_op("jaxsample::multinomial", _draw, mutates_args=())


def _fill_short_rows(indices: Tensor, weights: Tensor) -> Tensor:
    """Fill the slots left after a row's non-zero weights with its first items of zero weight."""
    is_zero = weights == 0
    nonzero_count = weights.shape[-1] - is_zero.sum(-1, keepdim=True)
    # This counts the slots that need filling from 1, and is at most 0 in the others.
    nth_zero = torch.arange(1, indices.shape[-1] + 1, device=indices.device) - nonzero_count
    if not (nth_zero > 0).any():
        return indices
    zero_indices = torch.searchsorted(is_zero.cumsum(-1).contiguous(), nth_zero.contiguous())
    return torch.where(nth_zero > 0, zero_indices, indices)


@_multinomial_op.register_fake
def _(input: Tensor, key: Tensor, count: int, replacement: bool, allow_short: bool) -> Tensor:
    return input.new_empty((*input.shape[:-1], count), dtype=torch.int64)


@_multinomial_op.register_vmap
def _(
    info: "VmapInfo",
    in_dims: tuple[int | None, ...],
    input: Tensor,
    key: Tensor,
    count: int,
    replacement: bool,
    allow_short: bool,
) -> tuple[Tensor, int]:
    """The `torch.vmap` rule. It returns the indices, and which of their axes is the mapped one."""
    input_axis, key_axis = in_dims[:2]
    if key_axis is None:  # randomness="same", so each lane draws with the same key
        assert input_axis is not None
        lanes = [
            _multinomial_op(lane, key, count, replacement, allow_short)
            for lane in input.unbind(input_axis)
        ]
        return torch.stack(lanes), 0
    # One lane's key serves them all, because the rows and draws of one call are independent.
    key = key.select(key_axis, 0)
    if input_axis is not None:
        rows = input.movedim(input_axis, 0)
        return _multinomial_op(rows, key, count, replacement, allow_short), 0
    if replacement or count == 1:  # the lanes share their weights, so one long draw is split up
        total = info.batch_size * count
        drawn = _multinomial_op(input, key, total, replacement=True, allow_short=allow_short)
        return drawn.unflatten(-1, (info.batch_size, count)), input.ndim - 1
    rows = input.expand(info.batch_size, *input.shape)
    return _multinomial_op(rows, key, count, replacement, allow_short), 0
