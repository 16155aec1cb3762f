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

from jaxsample import _bits, _select, _tree
from jaxsample._bits import Purpose, Seed
from jaxsample._faults import BAD_INDEX, Fault, Report, describe, first_place, flag, worst
from jaxsample._inputs import pick
from jaxsample._mesh import compiled
from jaxsample._rows import in_any_lane, map_rows
from jaxsample._schedule import settle
from jaxsample._shuffle import shuffle_static
from jaxsample._tree import Tree
from jaxsample._two_words import two_sum
from jaxsample._weights import Weights, is_sound

# An item above this log-mass beats one whose mass underflows, but for once in 2**56 races.
_SHALLOW = -48.0
# Logits are measured from their peak only while that leaves a small rounding error.
_LARGEST_ORIGIN = 256.0
# Neighbours near place k have the same float32 score about k times in 1e8.
_TIES_MATTER_FROM = 4096
_RUN_BITS = 6
_RUN = 2**_RUN_BITS

Rank = Callable[..., Array]


class Finish(NamedTuple):
    """The first items to finish, in order."""

    indices: Array
    scores: Array  # log(mass) + Gumbel, and -inf for a zero weight
    remainders: Array  # what rounding took from scores too deep to hold their noise


def first(
    seed: Seed, number: Array, tree: Tree, k: int, shuffles_ties: bool = True
) -> tuple[Array, Array]:
    """The first k indices of one row, and its fault code."""
    _, drawable = _count_items(tree)
    drawn = lax.iota(np.int32, k) < jnp.where(is_sound(tree.total), drawable, 0)
    indices = jnp.where(drawn, _run_row(seed, number, tree, k, shuffles_ties).indices, BAD_INDEX)
    return indices, _faults(tree, k)


@compiled()
def fault_of(weights: Weights, k: int) -> Report:
    """The fault that `first` would give, without the race."""
    return worst(_faults(_tree.build(weights), k))


def _faults(tree: Tree, k: int) -> Array:
    return jnp.maximum(tree.faults(), flag(_count_items(tree)[1] < k, Fault.TOO_FEW))


def run(seed: Seed, tree: Tree, k: int) -> Finish:
    """The first k of each row."""
    return map_rows(lambda number, row: _run_row(seed, number, row, k), tree.peak.shape, tree)


def _run_row(seed: Seed, number: Array, tree: Tree, k: int, shuffles_ties: bool = True) -> Finish:
    rank: Rank = functools.partial(top_k_fairly, seed, number) if shuffles_ties else _select.top_k
    # The weights alone choose the method. A choice that looked at the clocks would bias them.
    shallow_items, drawable = _count_items(tree)
    is_deep = shallow_items < jnp.minimum(k, drawable)
    shallow = _race_times(seed, number, tree, k, rank)

    def mend() -> Finish:
        deep = _race_scores(seed, number, tree, k, rank)
        return jax.tree.map(lambda a, b: jnp.where(is_deep, a, b), deep, shallow)

    return lax.cond(in_any_lane(is_deep), mend, lambda: shallow)


@jax.jit  # traced once for all its callers
def _count_items(tree: Tree) -> tuple[Array, Array]:
    """How many items of each row are shallow, and how many can be drawn, in one pass."""

    def tally(values: Array) -> Array:
        coarse, _ = tree.weights.holding(values).log_mass(tree.peak[..., None])
        return (coarse > _SHALLOW).astype(np.int32) << 16 | (coarse > -np.inf)

    counts = _tree.sum_blocks(_tree.sum_blocks(tree.weights.values, tally))
    return (counts >> 16).sum(-1, dtype=np.int32), (counts & 0xFFFF).sum(-1, dtype=np.int32)


def _clocks(seed: Seed, number: Array, nodes: Array, height: int) -> Array:
    high, low, _, _ = _bits.words(seed, Purpose.RACE, nodes, number, height)
    return _bits.exponential(high, low)


def _race_times(seed: Seed, number: Array, tree: Tree, k: int, rank: Rank) -> Finish:
    """Race whole blocks first: the first k items lie in the first k blocks."""
    weights = tree.weights
    height = _cheapest_height(weights.size, k)
    masses = tree.levels[height - 1] if height else weights.mass(tree.peak)
    speeds = settle(masses / _clocks(seed, number, _bits.counters(masses.shape), height))
    winners = rank(speeds, k)
    times = 1 / pick(speeds, winners)
    if height:
        width = _tree.FANOUT**height
        items = winners[:, None] * width + lax.iota(np.int32, width)
        masses = tree.mass_of(pick(weights.values, items))
        inside = (items >= 0) & (items < weights.size)
        alone = settle(_clocks(seed, number, items, 0) / jnp.where(inside, masses, 0))
        # Clocks have no memory, so a block's items trail its first as they would in a new race.
        delays = jnp.where(alone < np.inf, alone - alone.min(axis=1, keepdims=True), np.inf)
        times = (times[:, None] + delays).ravel()
        order = _select.top_k(-times, k)
        winners, times = pick(items.ravel(), order), pick(times, order)
    return Finish(winners, -jnp.log(times), jnp.zeros_like(times))


def top_k_fairly(seed: Seed, number: Array, scores: Array, k: int, *tie_breakers: Array) -> Array:
    """`top_k`, in which the lower index does not win the ties of float32 scores.

    Whole runs of scores are shuffled first, which is nearly free. Two items of one run tie as
    seldom as any two items of a short row.
    """
    runs = len(scores) // _RUN
    if k < _TIES_MATTER_FROM:
        return _select.top_k(scores, k, *tie_breakers)
    order = shuffle_static(_bits.derive(seed, Purpose.TIE, number), runs, _bits.counters((runs,)))

    def shuffled(values: Array) -> Array:
        whole_runs = values[: runs * _RUN].reshape(runs, _RUN)
        return jnp.concatenate([pick(whole_runs, order).ravel(), values[runs * _RUN :]])

    best = _select.top_k(shuffled(scores), k, *map(shuffled, tie_breakers))
    moved_by = jnp.pad((order - lax.iota(np.int32, runs)) * _RUN, (0, 1))  # a short last run stays
    return best + pick(settle(moved_by), best >> _RUN_BITS)


def _cheapest_height(size: int, k: int) -> int:
    def clocks_needed(height: int) -> float:
        return size / _tree.FANOUT**height + 2 * k * _tree.FANOUT**height if height else size

    return min(range(_tree.depth(size)), key=clocks_needed)


def _race_scores(seed: Seed, number: Array, tree: Tree, k: int, rank: Rank) -> Finish:
    """Sort two-word scores, whose noise survives at any depth, as under a mask of -1e9."""
    weights, origin = tree.weights, tree.peak
    if weights.is_log:
        origin = jnp.where(abs(origin) <= _LARGEST_ORIGIN, origin, 0)
    coarse, fine = weights.log_mass(origin)
    gumbel = -jnp.log(_clocks(seed, number, _bits.counters((weights.size,)), 0))
    scores, remainders = two_sum(coarse, settle(fine + gumbel))
    order = rank(scores, k, remainders)
    from_peak, lost = two_sum(pick(scores, order), (origin - tree.peak).astype(np.float32))
    return Finish(order, *two_sum(from_peak, lost + pick(remainders, order)))


def require_room(k: int, size: int) -> None:
    if k > size:
        raise ValueError(f"cannot draw {k} of {size} items without replacement")


def locate(weights: Weights, k: int, fault: Fault) -> str:
    if fault != Fault.TOO_FEW:
        return weights.locate(fault)
    drawable = weights.count_drawable()
    row = first_place(drawable < k)
    return f": {k} were asked for, and {drawable[row]} are drawable{describe('in row', row)}"
