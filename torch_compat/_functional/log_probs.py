"""Log-probabilities in torch's own operations, so that autograd differentiates them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jaxsample._interop import read_rows
from torch_compat._bridge.dlpack import as_tensor, to_host


def is_differentiated(tensor: Tensor) -> bool:
    return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


def as_floats(values: Any) -> Any:
    if values is None:
        return None
    tensor = as_tensor(values)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_logits(values: Any) -> Any:
    """Large integers are measured from their row's largest, or floats would lose their gaps."""
    tensor = None if values is None else as_tensor(values)
    if tensor is not None and not tensor.is_floating_point() and tensor.itemsize >= 4:
        return torch.tensor(read_rows(None, to_host(tensor))[0]).to(tensor.device, torch.float64)
    return as_floats(tensor)


def log_shares(weights: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """`select(log(weights / row_sums))`, for rows of any scale. A zero weight gives -inf."""
    peaks = weights.detach().amax(-1, keepdim=True)
    log_totals = (weights / peaks).sum(-1, keepdim=True).log()
    chosen, peaks, log_totals = (select(x.expand_as(weights)) for x in (weights, peaks, log_totals))
    # A zero weight must not meet log's infinite slope. In float64, large logarithms cancel well.
    log_ratios = torch.where(chosen > 0, chosen, 1).double().log() - peaks.double().log()
    return torch.where(chosen > 0, log_ratios.to(weights.dtype) - log_totals, -torch.inf)
