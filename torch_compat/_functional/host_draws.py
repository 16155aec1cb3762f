"""`multinomial` and `transition` without JAX, in float64: for small input, and in forked workers.

Two neighbouring prefix sums differ by an item's weight, to within 2**-53 of the total, and the
uniforms have 53 bits. Both errors are far inside the promise of exactness.
"""

import numpy as np
import torch

from jaxsample._interop import (
    MESSAGES,
    Fault,
    Locate,
    Weights,
    locate_distinct_fault,
    read_rows,
    require_enough_items,
)
from torch_compat._bridge.dlpack import to_host


def draw_on_host(
    input: torch.Tensor,
    key: torch.Tensor,
    count: int,
    is_distinct: bool = False,
    allow_short: bool = False,
    locate: Locate | None = None,
) -> torch.Tensor:
    weights = np.ascontiguousarray(read_rows(to_host(input), None)[0], np.float64)
    if is_distinct:
        require_enough_items(count, weights.shape[-1])
    peaks = weights.max(-1, keepdims=True)
    fault = _worst_fault(weights, peaks, count if is_distinct and not allow_short else 1)
    if fault:
        place = locate(fault) if locate else locate_distinct_fault(Weights(weights), count, fault)
        raise ValueError(MESSAGES[fault] + place)
    # NumPy's generator, as torch's keeps only 32 bits of a seed.
    random = np.random.default_rng(key.tolist())
    if is_distinct:
        with np.errstate(divide="ignore"):
            scores = np.log(weights) + random.gumbel(size=weights.shape)
        indices = torch.from_numpy(scores).topk(count).indices
    else:
        sums = np.cumsum(weights / peaks, -1)
        points = random.random((*weights.shape[:-1], count)) * sums[..., -1:]
        indices = torch.searchsorted(torch.from_numpy(sums), torch.from_numpy(points), right=True)
    return indices.to(input.device)


def _worst_fault(weights: np.ndarray, peaks: np.ndarray, needed: int) -> Fault:
    if np.isnan(highest := peaks.max(initial=0)):
        return Fault.NAN_WEIGHT
    if highest == np.inf:
        return Fault.INFINITE_WEIGHT
    if weights.min(initial=0) < 0:
        return Fault.NEGATIVE_WEIGHT
    if not peaks.all():
        return Fault.ZERO_WEIGHTS
    is_short = needed > 1 and (np.count_nonzero(weights, axis=-1) < needed).any()
    return Fault.TOO_FEW if is_short else Fault.NONE
