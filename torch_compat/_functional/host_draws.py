"""The draws of `multinomial` and `transition` without JAX, in float64 on the host.

Draws with replacement use inverse transform sampling, which searches a row's prefix sums for a
uniform number. Draws without replacement use Gumbel top-k.

Two neighbouring prefix sums differ by an item's weight to within 2**-53 of the total, and the
uniforms have 53 bits. Both errors are far smaller than jaxsample's promise of exactness allows.

A row of n weights costs O(n), plus a binary search for each draw or one top-k. For small input that
is quicker than calling JAX. It also works in a forked worker, where JAX may be unable to run.
"""

import numpy as np
import torch

from jaxsample._interop import (
    MESSAGES,
    Fault,
    Locate,
    Weights,
    locate_distinct_fault,
    read_weights_or_logits,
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
    """Draw `count` indices from each row of weights, and return them as `[*batch, count]`.

    Args:
        input: `[*batch, n]` weights.
        key: The result of `draw_key`.
        count: The number of draws from each row.
        is_distinct: Draw without replacement.
        allow_short: Accept a row with fewer than `count` non-zero weights. Its last slots then hold
            arbitrary items of zero weight.
        locate: Describes where a fault lies, for the error message. By default, the position is
            given within `input`.
    """
    host_input, _ = read_weights_or_logits(weights=to_host(input), logits=None)
    weights = np.ascontiguousarray(host_input, np.float64)
    if is_distinct:
        require_enough_items(count, weights.shape[-1])
    row_max = weights.max(-1, keepdims=True)
    fault = _worst_fault(weights, row_max, count if is_distinct and not allow_short else 1)
    if fault:
        location = (
            locate(fault) if locate else locate_distinct_fault(Weights(weights), count, fault)
        )
        raise ValueError(MESSAGES[fault] + location)
    # This uses NumPy's generator, because torch's keeps only 32 bits of a seed.
    rng = np.random.default_rng(key.tolist())
    if is_distinct:
        with np.errstate(divide="ignore"):
            scores = np.log(weights) + rng.gumbel(size=weights.shape)
        indices = torch.from_numpy(scores).topk(count).indices
    else:
        prefix_sums = np.cumsum(weights / row_max, -1)
        points = rng.random((*weights.shape[:-1], count)) * prefix_sums[..., -1:]
        indices = torch.searchsorted(
            torch.from_numpy(prefix_sums), torch.from_numpy(points), right=True
        )
    return indices.to(input.device)


def _worst_fault(weights: np.ndarray, row_max: np.ndarray, min_nonzero: int) -> Fault:
    """The most serious fault in any row. Each row needs `min_nonzero` non-zero weights."""
    if np.isnan(overall_max := row_max.max(initial=0)):
        return Fault.NAN_WEIGHT
    if overall_max == np.inf:
        return Fault.INFINITE_WEIGHT
    if weights.min(initial=0) < 0:
        return Fault.NEGATIVE_WEIGHT
    if not row_max.all():
        return Fault.ZERO_WEIGHTS
    is_short = min_nonzero > 1 and (np.count_nonzero(weights, axis=-1) < min_nonzero).any()
    return Fault.TOO_FEW if is_short else Fault.NONE
