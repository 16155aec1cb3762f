"""Several sources in given proportions."""

import math
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.feistel_shuffle import cycled_shuffle
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.export import exportable
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.checks.enforce import checks, enforce
from jaxsample._src.checks.faults import report_worst
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.weights import read_reals, read_weights
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, random_words
from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._base import Stream
from jaxsample.streams._basic import MAX_STREAM_ITEMS


@exportable
class _Forks(NamedTuple):
    """A halving of the sources. Entry i describes the fork between sources i - 1 and i."""

    light_share: Wide  # of the lighter side, in units of 2**-64
    light_is_left: Any
    short_run: Wide  # (2**64 - 1) // light_share


class Mixture(Stream):
    """Sources laid end to end, as in `ConcatDataset`, and read in given proportions.

    In any stretch of the stream, each of S sources is within `2 * ceil(log2(S))` items of its
    share. Each runs through its own shuffles, which carry on from one epoch into the next.

    Args:
        key: A PRNG key, or any Python integer.
        sizes: The number of items in each source.
        proportions: A concrete weight for each source, of any scale.
        length: Positions in an epoch; by default, the sum of the sizes.

    Examples:
        >>> indices = js.streams.Mixture(0, [2, 100], [1, 1]).batch(0, 8).indices
        >>> int((indices < 2).sum())
        4
    """

    static = ("_is_wide",)

    def __init__(
        self, key: Array | int, sizes: Any, proportions: Any, length: int | None = None
    ) -> None:
        sizes = [read_count(size, "a size", 0, MAX_STREAM_ITEMS) for size in sizes]
        shares = _read_proportions(proportions, len(sizes))
        total = read_count(sum(sizes), "the sum of the sizes", 1, MAX_STREAM_ITEMS)
        super().__init__(key, total if length is None else length)
        used = np.flatnonzero(shares)
        if empty := [int(source) for source in used if not sizes[source]]:
            raise ValueError(f"source {empty[0]} is empty, but its proportion is not zero")
        starts = [0, *accumulate(sizes)]
        self._sizes, self._starts = (
            uint64.from_ints([of[i] for i in used]) for of in (sizes, starts)
        )
        self._forks = _halve(shares[used])
        self._is_wide = total > MAX_ITEMS

    def prepare(self, epoch: Array, key: Array) -> Wide:
        return uint64.multiply_by_word(self._length, epoch)

    def at(self, prepared: Wide, position: Wide) -> Array | Wide:
        source, count = _blend(self._seed, self._forks, uint64.add(prepared, position))
        size, start = jax.tree.map(
            lambda part: gather_clipped(jnp.asarray(part), source), (self._sizes, self._starts)
        )
        index = uint64.add(start, cycled_shuffle(self._seed, size, count, source))
        return index if self._is_wide else index.low.astype(np.int32)


def _read_proportions(proportions: Any, count: int) -> np.ndarray:
    shares = np.asarray(read_reals(proportions, "proportions"))
    if shares.shape != (count,):
        raise ValueError(f"expected {count} proportions, got shape {shares.shape}")
    rows = read_weights(shares)
    with jax.ensure_compile_time_eval(), checks(True):
        enforce(
            "streams.Mixture", (None, report_worst(build_tree(rows).faults())), True, rows.locate
        )
    return shares.astype(np.float64)


def _halve(shares: np.ndarray) -> _Forks:
    sums = [Fraction(0), *accumulate(map(Fraction, shares.tolist()))]
    light_shares, is_left = [2**63] * len(shares), np.zeros(len(shares), bool)
    ranges = [(0, len(shares))]
    for low, high in ranges:
        if (middle := (low + high) // 2) > low:
            left, right = sums[middle] - sums[low], sums[high] - sums[middle]
            light_shares[middle] = math.ceil(min(left, right) / (left + right) * 2**64)
            is_left[middle] = left <= right
            ranges += (low, middle), (middle, high)
    short_runs = [(2**64 - 1) // share for share in light_shares]
    return _Forks(uint64.from_ints(light_shares), is_left, uint64.from_ints(short_runs))


def _blend(seed: Seed, forks: _Forks, count: Wide) -> tuple[Array, Wide]:
    """The source of item number `count`, and how many items that source gave before it.

    A fork whose lighter side has the share a cuts its items into runs of about 1 / a, and gives
    that side one item of each run. Choosing it at random keeps ranks from locking to a source.
    """
    forks = jax.tree.map(jnp.asarray, forks)

    def descend(_: Array, state: tuple[Array, Array, Wide]) -> tuple[Array, Array, Wide]:
        low, high, count = state
        middle = (low + high) // 2
        share, light_is_left, short_run = jax.tree.map(
            lambda x: materialize(gather_clipped(x, middle)), forks
        )
        run = jax.tree.map(materialize, uint64.multiply_high(count, share))
        place, last = _place_in_run(uint64.multiply_low(count, share), share, short_run)
        noise = Wide(*random_words(seed, Purpose.BLEND, run.high, run.low, middle)[:2])
        chosen = uint64.multiply_high(noise, uint64.add(last, uint64.from_word(1)))
        order = materialize(
            uint64.less(chosen, place).astype(np.int32) - uint64.less(place, chosen)
        )
        is_light, light_count = order == 0, uint64.add(run, uint64.from_word(order > 0))
        own_count = uint64.where(is_light, light_count, uint64.subtract(count, light_count))
        goes_left = (is_light == light_is_left) & (middle > low)
        return (
            jnp.where(goes_left, low, middle),
            jnp.where(goes_left, middle, high),
            uint64.where(middle > low, own_count, count),
        )

    sources = len(forks.light_is_left)
    zeros = jnp.zeros_like(count.low, np.int32)
    start = tree_varying_like((zeros, zeros + sources, count), seed, forks)
    source, _, count = lax.fori_loop(0, (sources - 1).bit_length(), descend, start)
    return source, count


def _place_in_run(fraction: Wide, share: Wide, short_run: Wide) -> tuple[Wide, Wide]:
    """`fraction // share`, and the last such place in the run. Division would be far slower."""
    estimate = uint64.multiply_high(fraction, short_run)  # right, or one too small
    rest = uint64.subtract(fraction, uint64.multiply_low(estimate, share))
    is_right = uint64.less(rest, share)
    rest = uint64.where(is_right, rest, uint64.subtract(rest, share))
    covered = uint64.multiply_low(short_run, share)
    is_short = uint64.less(Wide(~covered.high, ~covered.low), rest)
    place = uint64.add(estimate, uint64.from_word(~is_right))
    return jax.tree.map(
        materialize, (place, uint64.subtract(short_run, uint64.from_word(is_short)))
    )
