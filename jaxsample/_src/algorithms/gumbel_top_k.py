"""Weighted draws without replacement, as a race of exponential clocks.

Item i finishes at time E_i / w_i, and the order of finishing is the order of successive draws
(Efraimidis and Spirakis, 2006). Minus the log of that time is the item's Gumbel score.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.feistel_shuffle import shuffle_static
from jaxsample._src.algorithms.tree_descent import (
    FANOUT,
    WeightTree,
    build_tree,
    sum_blocks,
    tree_depth,
)
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, gather_clipped
from jaxsample._src.backend.top_k import top_k
from jaxsample._src.backend.vmap_rules import in_any_lane, map_rows
from jaxsample._src.checks.faults import (
    BAD_INDEX,
    Fault,
    Report,
    describe_place,
    fault_where,
    first_place,
    report_worst,
)
from jaxsample._src.numerics.double_float import two_sum
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed, random_words
from jaxsample._src.numerics.variates import standard_exponential
from jaxsample._src.numerics.weights import Weights, is_valid_total

# An item above this log-mass beats one whose mass underflows, but for once in 2**56 races.
_SHALLOW = -48.0
# Logits are measured from their peak only while that leaves a small rounding error.
_LARGEST_ORIGIN = 256.0
# Neighbours near place k have the same float32 score about k times in 1e8.
_TIES_MATTER_FROM = 4096
_RUN_BITS = 6
_RUN = 2**_RUN_BITS

Rank = Callable[..., Array]


class TopScores(NamedTuple):
    """The first items to finish, in order."""

    indices: Array
    scores: Array  # log(mass) + Gumbel, and -inf for a zero weight
    remainders: Array  # what rounding took from scores too deep to hold their noise


def gumbel_top_k_indices(
    seed: Seed, number: Array, tree: WeightTree, k: int, shuffles_ties: bool = True
) -> tuple[Array, Array]:
    """The first k indices of one row, and its fault code."""
    _, drawable = _count_items(tree)
    drawn = lax.iota(np.int32, k) < jnp.where(is_valid_total(tree.total), drawable, 0)
    indices = jnp.where(
        drawn, _top_k_of_row(seed, number, tree, k, shuffles_ties).indices, BAD_INDEX
    )
    return indices, _faults(tree, k)


@compiled()
def report_distinct_draw(weights: Weights, k: int) -> Report:
    """The fault that `first` would give, without the race."""
    return report_worst(_faults(build_tree(weights), k))


def _faults(tree: WeightTree, k: int) -> Array:
    return jnp.maximum(tree.faults(), fault_where(_count_items(tree)[1] < k, Fault.TOO_FEW))


def gumbel_top_k(seed: Seed, tree: WeightTree, k: int) -> TopScores:
    """The first k of each row."""
    return map_rows(
        lambda number, row: _top_k_of_row(seed, number, row, k), tree.row_max.shape, tree
    )


def _top_k_of_row(
    seed: Seed, number: Array, tree: WeightTree, k: int, shuffles_ties: bool = True
) -> TopScores:
    rank: Rank = functools.partial(top_k_with_random_ties, seed, number) if shuffles_ties else top_k
    # The weights alone choose the method. A choice that looked at the clocks would bias them.
    shallow_items, drawable = _count_items(tree)
    is_deep = shallow_items < jnp.minimum(k, drawable)
    shallow = _top_k_by_arrival_time(seed, number, tree, k, rank)

    def mend() -> TopScores:
        deep = _top_k_by_log_score(seed, number, tree, k, rank)
        return jax.tree.map(lambda a, b: jnp.where(is_deep, a, b), deep, shallow)

    return lax.cond(in_any_lane(is_deep), mend, lambda: shallow)


@jax.jit  # traced once for all its callers
def _count_items(tree: WeightTree) -> tuple[Array, Array]:
    """How many items of each row are shallow, and how many can be drawn, in one pass."""

    def tally(values: Array) -> Array:
        coarse, _ = tree.weights.with_values(values).log_mass(tree.row_max[..., None])
        return (coarse > _SHALLOW).astype(np.int32) << 16 | (coarse > -np.inf)

    counts = sum_blocks(sum_blocks(tree.weights.values, tally))
    return (counts >> 16).sum(-1, dtype=np.int32), (counts & 0xFFFF).sum(-1, dtype=np.int32)


def _exponential_noise(seed: Seed, number: Array, nodes: Array, height: int) -> Array:
    high, low, _, _ = random_words(seed, Purpose.GUMBEL, nodes, number, height)
    return standard_exponential(high, low)


def _top_k_by_arrival_time(
    seed: Seed, number: Array, tree: WeightTree, k: int, rank: Rank
) -> TopScores:
    """Race whole blocks first: the first k items lie in the first k blocks."""
    weights = tree.weights
    height = _cheapest_height(weights.size, k)
    masses = tree.levels[height - 1] if height else weights.mass(tree.row_max)
    speeds = materialize(masses / _exponential_noise(seed, number, counters(masses.shape), height))
    winners = rank(speeds, k)
    times = 1 / gather_clipped(speeds, winners)
    if height:
        width = FANOUT**height
        items = winners[:, None] * width + lax.iota(np.int32, width)
        masses = tree.rescale(gather_clipped(weights.values, items))
        inside = (items >= 0) & (items < weights.size)
        alone = materialize(
            _exponential_noise(seed, number, items, 0) / jnp.where(inside, masses, 0)
        )
        # Clocks have no memory, so a block's items trail its first as they would in a new race.
        delays = jnp.where(alone < np.inf, alone - alone.min(axis=1, keepdims=True), np.inf)
        times = (times[:, None] + delays).ravel()
        order = top_k(-times, k)
        winners, times = gather_clipped(items.ravel(), order), gather_clipped(times, order)
    return TopScores(winners, -jnp.log(times), jnp.zeros_like(times))


def top_k_with_random_ties(
    seed: Seed, number: Array, scores: Array, k: int, *tie_breakers: Array
) -> Array:
    """`top_k`, in which the lower index does not win the ties of float32 scores.

    Whole runs of scores are shuffled first, which is nearly free. Two items of one run tie as
    seldom as any two items of a short row.
    """
    runs = len(scores) // _RUN
    if k < _TIES_MATTER_FROM:
        return top_k(scores, k, *tie_breakers)
    order = shuffle_static(derive_seed(seed, Purpose.TIE, number), runs, counters((runs,)))

    def shuffled(values: Array) -> Array:
        whole_runs = values[: runs * _RUN].reshape(runs, _RUN)
        return jnp.concatenate([gather_clipped(whole_runs, order).ravel(), values[runs * _RUN :]])

    best = top_k(shuffled(scores), k, *map(shuffled, tie_breakers))
    moved_by = jnp.pad((order - lax.iota(np.int32, runs)) * _RUN, (0, 1))  # a short last run stays
    return best + gather_clipped(materialize(moved_by), best >> _RUN_BITS)


def _cheapest_height(size: int, k: int) -> int:
    def clocks_needed(height: int) -> float:
        width = FANOUT**height
        return size / width + tuning.GATHERED_ITEM_COST * k * width if height else size

    return min(range(tree_depth(size)), key=clocks_needed)


def _top_k_by_log_score(
    seed: Seed, number: Array, tree: WeightTree, k: int, rank: Rank
) -> TopScores:
    """Sort two-word scores, whose noise survives at any depth, as under a mask of -1e9."""
    weights, origin = tree.weights, tree.row_max
    if weights.is_log:
        origin = jnp.where(abs(origin) <= _LARGEST_ORIGIN, origin, 0)
    coarse, fine = weights.log_mass(origin)
    gumbel = -jnp.log(_exponential_noise(seed, number, counters((weights.size,)), 0))
    scores, remainders = two_sum(coarse, materialize(fine + gumbel))
    order = rank(scores, k, remainders)
    from_peak, lost = two_sum(
        gather_clipped(scores, order), (origin - tree.row_max).astype(np.float32)
    )
    return TopScores(order, *two_sum(from_peak, lost + gather_clipped(remainders, order)))


def require_enough_items(k: int, size: int) -> None:
    if k > size:
        raise ValueError(f"cannot draw {k} of {size} items without replacement")


def locate_distinct_fault(weights: Weights, k: int, fault: Fault) -> str:
    if fault != Fault.TOO_FEW:
        return weights.locate(fault)
    drawable = weights.count_drawable()
    row = first_place(drawable < k)
    return f": {k} were asked for, and {drawable[row]} are drawable{describe_place('in row', row)}"
