"""Log-probabilities computed with torch operations, so that autograd can differentiate them."""

from collections.abc import Callable
from typing import overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jaxsample._interop import ArrayInput, read_weights_or_logits
from torch_compat._bridge.dlpack import as_tensor, to_host


def is_differentiated(tensor: Tensor) -> bool:
    """Whether reverse-mode or forward-mode autograd is tracking the tensor."""
    return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


@overload
def as_floats(values: None) -> None: ...
@overload
def as_floats(values: ArrayInput) -> Tensor: ...
def as_floats(values: ArrayInput | None) -> Tensor | None:
    """The values as a floating-point tensor of at least float32's precision."""
    if values is None:
        return None
    tensor = as_tensor(values)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@overload
def as_logits(values: None) -> None: ...
@overload
def as_logits(values: ArrayInput) -> Tensor: ...
def as_logits(values: ArrayInput | None) -> Tensor | None:
    """The logits as a floating-point tensor of at least float32's precision.

    Integers of 32 bits or more become float64. 64-bit integers first have their row maximum
    subtracted, because converting them directly could round away their differences.
    """
    tensor = None if values is None else as_tensor(values)
    if tensor is not None and not tensor.is_floating_point() and tensor.itemsize >= 4:
        logits, _ = read_weights_or_logits(weights=None, logits=to_host(tensor))
        return torch.tensor(logits).to(tensor.device, torch.float64)
    return as_floats(tensor)


def log_probs_from_weights(weights: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """`select(log(weights / row_sums))`, for rows of any scale. A zero weight gives -inf.

    `select` gathers the wanted entries from a tensor that has the shape of `weights`.
    """
    row_max = weights.detach().amax(-1, keepdim=True)
    log_totals = (weights / row_max).sum(-1, keepdim=True).log()
    selected, row_max, log_totals = (
        select(x.expand_as(weights)) for x in (weights, row_max, log_totals)
    )
    # Zero weights are replaced by 1, since log's infinite slope at 0 would make the gradient NaN.
    # The two logarithms may be large and nearly equal, so they are subtracted in float64.
    log_ratios = torch.where(selected > 0, selected, 1).double().log() - row_max.double().log()
    return torch.where(selected > 0, log_ratios.to(weights.dtype) - log_totals, -torch.inf)
