"""`torch.multinomial`, exactly."""

from typing import Any

import torch

import jaxsample as js
from jaxsample import _distinct
from jaxsample._inputs import read_count
from jaxsample._reading import read_weights
from torch_compat._bridge.dlpack import as_tensor, call_jax, draw_key


def multinomial(
    input: torch.Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Draw `num_samples` indices from each row of weights, as `torch.multinomial` does.

    Rows may have any batch shape, any real dtype and up to 2**31 - 1 categories. Bad weights,
    and too few non-zero ones, raise a `ValueError`. It works under `torch.vmap` and
    `torch.compile`.

    Returns:
        int64 indices of shape `[*batch, num_samples]`, on the input's device.

    Examples:
        >>> tc.multinomial(torch.tensor([[0.0, 2.0], [5.0, 0.0]]), 1)
        tensor([[1],
                [0]])
    """
    return _draw(as_tensor(input).detach(), draw_key(generator), num_samples, replacement)


@torch.library.custom_op("jaxsample::multinomial", mutates_args=())
def _draw(input: torch.Tensor, key: torch.Tensor, count: int, replacement: bool) -> torch.Tensor:
    count = read_count(count, "num_samples", 1)
    is_single_or_replaced = replacement or count == 1

    def draw(key: Any, weights: Any) -> Any:
        if is_single_or_replaced:
            return js.categorical(key, weights=weights, sample_shape=count)
        return _distinct.checked_draw(key, read_weights(weights, deep=True), (count,), check=True)

    indices = call_jax(draw, key, input)
    return indices.movedim(0, -1).contiguous() if is_single_or_replaced else indices


@_draw.register_fake
def _(input: torch.Tensor, key: torch.Tensor, count: int, replacement: bool) -> torch.Tensor:
    return input.new_empty((*input.shape[:-1], count), dtype=torch.int64)


@_draw.register_vmap
def _(
    info: Any, axes: Any, input: torch.Tensor, key: torch.Tensor, count: int, replacement: bool
) -> tuple[torch.Tensor, int]:
    input_axis, key_axis = axes[:2]
    if key_axis is None:  # randomness="same"
        lanes = [_draw(lane, key, count, replacement) for lane in input.unbind(input_axis)]
        return torch.stack(lanes), 0
    key = key.select(key_axis, 0)  # rows and draws are independent already
    if input_axis is not None:
        return _draw(input.movedim(input_axis, 0), key, count, replacement), 0
    if replacement or count == 1:
        drawn = _draw(input, key, info.batch_size * count, True)
        return drawn.unflatten(-1, (info.batch_size, count)), input.ndim - 1
    return _draw(input.expand(info.batch_size, *input.shape), key, count, False), 0
