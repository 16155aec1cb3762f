"""The draws of `multinomial` and `transition` without JAX, in float64 on the host.

They compile nothing, so they serve every call that is too short to repay a compilation. They also
work in a forked worker, where JAX may be unable to run.

Draws with replacement use inverse transform sampling, which searches a row's prefix sums for a
uniform number. Two neighbouring prefix sums differ by an item's weight to within 2**-53 of the
total, and the uniforms have 53 bits. Both errors are far smaller than the promise of exactness
allows. Prefix sums are slow, so a long row is searched twice: for a block, and then within it.

Draws without replacement use Gumbel top-k, in its form with exponential arrival times.
"""

import math
from typing import Any, cast

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor

from jaxsample._interop import (
    MESSAGES,
    Fault,
    Locate,
    Weights,
    locate_distinct_fault,
    padded_size,
    read_weights_or_logits,
    require_enough_items,
)
from torch_compat import _tuning
from torch_compat._bridge.dlpack import to_host

# A block is summed in float32, whose rounding must stay well within the promise of exactness.
_MAX_BLOCK_WIDTH = 128
# Above this, a number can be multiplied by any uniform and stay a normal float64.
_MIN_ORDINARY = 1e-200


def suits_host(rows: int, size: int, count: int, is_distinct: bool) -> bool:
    """Whether `draw_on_host` is so quick for this shape that compiling would not repay itself."""
    width = 1 if is_distinct else _block_width(rows, size, count)
    weights_searched = rows * (size if width == 1 else size // width + count * width)
    if count == 1:
        return weights_searched <= _tuning.MAX_HOST_WEIGHTS_FOR_ONE_DRAW
    return weights_searched <= _tuning.MAX_HOST_WEIGHTS and rows * count <= _tuning.MAX_HOST_DRAWS


def draw_on_host(
    input: Tensor,
    key: Tensor,
    count: int,
    is_distinct: bool = False,
    allow_short: bool = False,
    locate: Locate | None = None,
) -> Tensor:
    """Draw `count` indices from each row of weights, and return them as `[*batch, count]`.

    Args:
        input: `[*batch, n]` weights.
        key: The result of `draw_key` or `draw_key_words`.
        count: The number of draws from each row.
        is_distinct: Draw without replacement.
        allow_short: Accept a row with fewer than `count` non-zero weights. Its last slots then hold
            arbitrary items of zero weight.
        locate: Describes where a fault lies, for the error message. By default, the position is
            given within `input`.
    """
    rng = np.random.Generator(np.random.SFC64(cast(np.random.SeedSequence, _SeedWords(key))))
    weights = input.cpu().contiguous()
    require_drawable_shape(weights, count if is_distinct else 1)
    if weights.dtype != torch.float32:
        weights = weights.to(torch.float64 if weights.itemsize == 8 else torch.float32)
    if weights.numel() and not weights.amin().item() >= 0:  # some weight is negative or NaN
        indices = None
    elif is_distinct:
        indices = _first_arrivals(weights.double(), rng, count, allow_short)
    elif (indices := _search_blocks(weights, rng, count)) is None:
        indices = _search(weights.double(), rng, count)
    if indices is None:
        require_valid(input, count if is_distinct and not allow_short else 1, locate)
    assert indices is not None
    return indices if input.is_cpu else indices.to(input.device)


def require_drawable_shape(weights: Tensor, distinct_count: int) -> None:
    """Raise unless the weights are real, and each row has at least `distinct_count` of them."""
    if not weights.ndim or not 0 < weights.shape[-1] < 2**31 or weights.is_complex():
        read_weights_or_logits(weights=to_host(weights), logits=None)  # raises, with the cause
    require_enough_items(distinct_count, weights.shape[-1])


def require_valid(input: Tensor, min_nonzero: int, locate: Locate | None = None) -> None:
    """Raise for the most serious fault in the weights. It is slow, so call it once a draw fails."""
    weights = Weights(to_host(input))
    worst_first = Fault.NAN_WEIGHT, Fault.INFINITE_WEIGHT, Fault.NEGATIVE_WEIGHT, Fault.ZERO_WEIGHTS
    fault = next((fault for fault in worst_first if weights.fault_mask(fault).any()), None)
    if fault is None and (weights.count_drawable() < min_nonzero).any():
        fault = Fault.TOO_FEW
    if fault:
        location = locate(fault) if locate else locate_distinct_fault(weights, min_nonzero, fault)
        raise ValueError(MESSAGES[fault] + location)


class _SeedWords(ISeedSequence):
    """Seeds a NumPy generator with a key, as torch's own would keep only 32 bits of it.

    The key is already random. NumPy's usual hashing of a seed takes longer than a small draw.
    """

    def __init__(self, key: Tensor) -> None:
        self._words = key.tolist()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        high, low = self._words
        return np.array([high << 32 | low] * n_words, dtype)


def _search(weights: Tensor, rng: np.random.Generator, count: int) -> Tensor | None:
    """Draw with replacement from non-negative float64 rows. Return None if a row is bad."""
    prefix_sums = weights.cumsum(-1)
    if not _are_ordinary(totals := prefix_sums.numpy()[..., -1:]):
        prefix_sums = (weights / weights.amax(-1, keepdim=True)).cumsum(-1)
        if not _are_ordinary(totals := prefix_sums.numpy()[..., -1:]):
            return None
    points = rng.random((*totals.shape[:-1], count)) * totals
    # Searches in order read the same memory one after another. A shuffle then undoes the order.
    if is_sorted := count >= _tuning.MIN_SORTED_SEARCHES:
        points.sort()
    indices = torch.searchsorted(prefix_sums, torch.from_numpy(points), right=True)
    if is_sorted:
        rng.permuted(indices.numpy(), axis=-1, out=indices.numpy())
    return indices


def _are_ordinary(totals: np.ndarray) -> bool:
    """Whether all totals are finite, and so far above zero that no part of one loses precision."""
    if totals.size == 1:  # Python compares one number quicker than NumPy does
        return _MIN_ORDINARY < totals.item() < math.inf
    return bool(totals.min(initial=1) > _MIN_ORDINARY and totals.max(initial=1) < math.inf)


def _block_width(rows: int, size: int, count: int) -> int:
    """The width of block that leaves the fewest prefix sums, or 1 if blocks would not pay."""
    width = min(math.isqrt(size // count), _MAX_BLOCK_WIDTH)
    pays = rows * size >= _tuning.MIN_ITEMS_FOR_BLOCKS and width >= _tuning.MIN_BLOCK_WIDTH
    return padded_size(width) if pays else 1  # torch sums a power of two about twice as quickly


def _search_blocks(weights: Tensor, rng: np.random.Generator, count: int) -> Tensor | None:
    """Draw a block and then one of its items. Return None if that is not quicker, or cannot work.

    It cannot if a row is bad, or if the sum of a block overflows.
    """
    size = weights.shape[-1]
    width = _block_width(weights.numel() // size, size, count)
    if width == 1:
        return None
    whole_blocks, rest = weights.unfold(-1, width, width), weights[..., size - size % width :]
    sums = torch.cat([whole_blocks.sum(-1), rest.sum(-1, keepdim=True)], -1)
    blocks = _search(sums.double(), rng, count)
    if blocks is None:
        return None
    # The last block may be short. It is read from further back, with the extra items set to zero.
    starts = (blocks * width).clamp(max=size - width)
    row_starts = torch.arange(0, weights.numel(), size, device="cpu").view(*weights.shape[:-1], 1)
    windows = weights.view(-1).unfold(0, width, 1)
    items = windows.index_select(0, (row_starts + starts).view(-1))
    items[:, : -size % width].masked_fill_((blocks == size // width).view(-1, 1), 0)
    within = _search(items.double(), rng, 1)
    assert within is not None
    return starts + within.view(starts.shape)


def _first_arrivals(
    weights: Tensor, rng: np.random.Generator, count: int, allow_short: bool
) -> Tensor | None:
    """Draw without replacement from non-negative float64 rows. Return None if a row is bad."""
    # The smallest float keeps the noise above zero, so that a zero weight scores exactly zero.
    noise = torch.from_numpy(rng.standard_exponential(weights.shape)).clamp_(min=2.0**-1022)
    scores, indices = (weights / noise).topk(count)
    if _are_ordinary(scores.numpy()):
        return indices
    # Some row is bad or short, or has weights so extreme that they must be ranked by logarithms.
    scores, indices = (weights.log() - noise.log()).topk(count)
    return indices if scores[..., : 1 if allow_short else count].isfinite().all() else None
