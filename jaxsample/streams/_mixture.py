"""A stream that interleaves several sources in given proportions.

The sources are the leaves of a balanced binary tree, and each position descends it from the root.
A fork numbers the positions that reach it 0, 1, 2, ... If its lighter side has the share a, it puts
number n into the run `floor(n * a)`, so that each run has about 1 / a numbers. One random member of
each run goes to the lighter side, and the others go to the heavier side. The run also tells how
many earlier numbers went each way, which is the position's number at the next fork. At a leaf, that
number is read from the source's own sequence of shuffles.

The arithmetic is in 64-bit integers, and each share is rounded up to a multiple of 2**-64. Of the
first n numbers at a fork, the lighter side gets n * a to within one, so in any stretch it is within
two of its share. The errors of the forks on the way to a source add up to at most two a level.

With S sources, a position costs `ceil(log2(S))` forks and one evaluation of a shuffle, wherever it
lies in the stream. The tree takes O(S) memory.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.feistel_shuffle import cycled_shuffle
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.checks.enforce import checks, enforce
from jaxsample._src.checks.faults import report_worst
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.weights_and_logits import read_reals, read_weights
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, random_words
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.types import AnyArray, ArrayInput
from jaxsample.streams._base import Stream
from jaxsample.streams._simple_orders import MAX_STREAM_ITEMS


@exportable
class _Forks(NamedTuple):
    """The forks of the tree of sources, each of which splits a range of sources in the middle.

    Entry i of each array describes the fork that splits between sources i - 1 and i. Entry 0 is
    only a placeholder.

    Attributes:
        light_share: The lighter side's share of the fork's weight, in units of 2**-64.
        light_is_left: Whether the lighter side is the one with the lower source numbers.
        short_run: `(2**64 - 1) // light_share`. Every run has this length, or one more.
    """

    light_share: Wide
    light_is_left: AnyArray
    short_run: Wide


class Mixture(Stream):
    """Indices into several sources, which are read in given proportions.

    The items are numbered as if the sources were laid end to end, as in `ConcatDataset`. In any
    stretch of the stream, each of S sources is within `2 * ceil(log2(S))` items of its share. Each
    source is read in one shuffle after another, and a new epoch continues the current shuffle.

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
        self,
        key: Array | int,
        sizes: Iterable[SupportsIndex],
        proportions: ArrayInput,
        length: int | None = None,
    ) -> None:
        counts = [read_count(size, "a size", 0, MAX_STREAM_ITEMS) for size in sizes]
        shares = _read_proportions(proportions, len(counts))
        total = read_count(sum(counts), "the sum of the sizes", 1, MAX_STREAM_ITEMS)
        super().__init__(key, total if length is None else length)
        used = np.flatnonzero(shares)
        if empty := [int(source) for source in used if not counts[source]]:
            raise ValueError(f"source {empty[0]} is empty, but its proportion is not zero")
        starts = [0, *accumulate(counts)]
        self._sizes = uint64.from_ints([counts[source] for source in used])
        self._starts = uint64.from_ints([starts[source] for source in used])
        self._forks = _build_forks(shares[used])
        self._is_wide = total > MAX_ITEMS

    def prepare(self, epoch: Array, key: Array) -> Wide:
        """The number of positions in all earlier epochs, from which this epoch continues."""
        return uint64.multiply_by_word(self._length, epoch)

    def at(self, prepared: Wide, position: Wide) -> Array | Wide:
        source, count = _source_and_count(self._seed, self._forks, uint64.add(prepared, position))
        size, start = jax.tree.map(
            lambda part: gather_clipped(jnp.asarray(part), source), (self._sizes, self._starts)
        )
        index = uint64.add(start, cycled_shuffle(self._seed, size, count, source))
        return index if self._is_wide else index.low.astype(np.int32)


def _read_proportions(proportions: ArrayInput, count: int) -> np.ndarray:
    """`count` proportions in float64. Bad values raise the same errors as bad weights do."""
    shares = np.asarray(read_reals(proportions, "proportions"))
    if shares.shape != (count,):
        raise ValueError(f"expected {count} proportions, got shape {shares.shape}")
    rows = read_weights(shares)
    # The forks are built on the host, so this raises at once, even under `jit` or `checks(False)`.
    with jax.ensure_compile_time_eval(), checks(True):
        report = report_worst(build_tree(rows).faults())
        enforce("streams.Mixture", (None, report), check=True, locate=rows.locate)
    return shares.astype(np.float64)


def _build_forks(shares: np.ndarray) -> _Forks:
    """The tree for positive `shares`. Sums are exact fractions, so that no small share is lost."""
    sums = [Fraction(0), *accumulate(map(Fraction, shares.tolist()))]
    light_shares, is_left = [2**63] * len(shares), np.zeros(len(shares), bool)
    ranges = [(0, len(shares))]
    for low, high in ranges:  # the list grows as ranges are split
        if (middle := (low + high) // 2) > low:
            left, right = sums[middle] - sums[low], sums[high] - sums[middle]
            light_shares[middle] = math.ceil(min(left, right) / (left + right) * 2**64)
            is_left[middle] = left <= right
            ranges += [(low, middle), (middle, high)]
    short_runs = [(2**64 - 1) // share for share in light_shares]
    return _Forks(uint64.from_ints(light_shares), is_left, uint64.from_ints(short_runs))


def _source_and_count(seed: Seed, forks: _Forks, count: Wide) -> tuple[Array, Wide]:
    """The source at position `count` of the whole mixture, and how many items it gave before.

    The lighter side's member of each run is chosen at random. A rank reads positions at a fixed
    stride, so with a fixed choice it could get the same source every time.
    """
    forks = jax.tree.map(jnp.asarray, forks)

    def descend(_: Array, state: tuple[Array, Array, Wide]) -> tuple[Array, Array, Wide]:
        # The sources in `range(low, high)` remain, and `count` is the number at their fork.
        low, high, count = state
        middle = (low + high) // 2
        share, light_is_left, short_run = jax.tree.map(
            lambda x: materialize(gather_clipped(x, middle)), forks
        )
        # The whole part of `count * share / 2**64` is the run, and its fraction gives the place.
        run = jax.tree.map(materialize, uint64.multiply_high(count, share))
        place, last = _place_in_run(uint64.multiply_low(count, share), share, short_run)
        noise = Wide(*random_words(seed, Purpose.BLEND, run.high, run.low, middle)[:2])
        light_place = uint64.multiply_high(noise, uint64.add(last, uint64.from_word(1)))
        # The sign of `place - light_place`.
        sign = materialize(
            uint64.less(light_place, place).astype(np.int32) - uint64.less(place, light_place)
        )
        is_light = sign == 0
        # The lighter side got one number from each earlier run, and perhaps one from this run.
        light_count = uint64.add(run, uint64.from_word(sign > 0))
        own_count = uint64.where(is_light, light_count, uint64.subtract(count, light_count))
        # Where `middle == low`, the descent has already reached a leaf, and stays there.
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
    """A number's place in its run, counted from 0, and the last place of that run.

    `fraction` is `number * share % 2**64`. It grows by `share` from one number to the next, and
    wraps when a new run begins, so the place is `fraction // share`. Dividing would be far slower
    than multiplying by `short_run`, which is the reciprocal of `share` in fixed point.
    """
    estimate = uint64.multiply_high(fraction, short_run)  # the quotient, or one less
    rest = uint64.subtract(fraction, uint64.multiply_low(estimate, share))
    is_right = uint64.less(rest, share)
    rest = uint64.where(is_right, rest, uint64.subtract(rest, share))
    # `rest` is the fraction at the run's first place. The run is short if adding `short_run` shares
    # to it would wrap, that is, if it exceeds `2**64 - 1 - covered`, the complement of `covered`.
    covered = uint64.multiply_low(short_run, share)
    is_short = uint64.less(Wide(~covered.high, ~covered.low), rest)
    place = uint64.add(estimate, uint64.from_word(~is_right))
    return jax.tree.map(
        materialize, (place, uint64.subtract(short_run, uint64.from_word(is_short)))
    )
