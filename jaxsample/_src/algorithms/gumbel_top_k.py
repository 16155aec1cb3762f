"""Weighted draws without replacement, by Gumbel top-k.

Item i gets the arrival time `E_i / w_i`, where `E_i` is standard exponential noise and `w_i` is its
mass (its weight rescaled by the row's maximum). The first k items to arrive are the sample. Minus
the log of an arrival time is the item's Gumbel score, so these are also the k highest scores.

The order of arrival has the distribution of successive draws without replacement (Efraimidis and
Spirakis, 2006). Arrival times are float32, so a row that has to draw very light items is ranked by
double-float log scores instead. For a large k, ties between float32 scores are broken at random.

A row costs O(n) plus a top-k. When k is small beside n, whole blocks of items get arrival times
first, and only the items of the first k blocks need noise of their own.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.feistel_shuffle import shuffle, shuffle_static
from jaxsample._src.algorithms.tree_descent import (
    FANOUT,
    WeightTree,
    build_tree,
    level_size,
    sum_blocks,
    tree_depth,
)
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, gather_clipped
from jaxsample._src.backend.meshes import is_multi_device
from jaxsample._src.backend.top_k import top_k
from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.backend.vmap_rules import in_any_lane, map_rows
from jaxsample._src.checks.faults import (
    BAD_INDEX,
    Fault,
    Report,
    describe_index,
    fault_where,
    first_true_index,
    report_worst,
)
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.double_float import two_sum
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed, random_words
from jaxsample._src.numerics.rescaled_weights import Weights, is_valid_total
from jaxsample._src.numerics.variates import standard_exponential

# An item whose log-mass is above this counts as heavy. An item whose mass underflows in float32
# would arrive before a heavy one only once in 2**56 times.
_MIN_HEAVY_LOG_MASS = -48.0
# Log scores subtract the row maximum from the logits only if its magnitude is at most this. The
# rounding error of that subtraction is added to the noise, so it has to be small.
_LARGEST_ORIGIN = 256.0
# Two neighbours near rank k have the same float32 score about k times in 1e8, so ties matter only
# for a large k.
_MIN_K_FOR_RANDOM_TIES = 4096
# To break ties, scores are shuffled in blocks of this size.
_TIE_BLOCK_BITS = 6
_TIE_BLOCK = 2**_TIE_BLOCK_BITS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ranking:
    """All that decides a row's order, other than its weights and its noise.

    With the same ranking, a row that is padded with zero weights gives the same order, and asking
    for more items only makes the order longer. All but `height` may then be traced.

    Attributes:
        size: The number of items, without padding.
        k: The number of items that will be used.
        block_count: The length of the unpadded row's tree level at `height`.
        shuffles_ties: Whether ties are broken at random. Otherwise the lower index wins.
        height: The height of the blocks that are ranked first. At height 0, a block is one item.
    """

    size: int | Array
    k: int | Array
    block_count: int | Array
    shuffles_ties: bool | Array
    height: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(cls, size: int, k: int, may_shuffle_ties: bool = True) -> "Ranking":
        """Some saved streams need `may_shuffle_ties=False` in order to resume."""
        height = _cheapest_block_height(size, k)
        shuffles_ties = may_shuffle_ties and k >= _MIN_K_FOR_RANDOM_TIES
        return cls(size, k, level_size(size, height), shuffles_ties, height)

    def most_draws(self, size: int) -> int:
        """An upper bound on the k for which `plan` chooses this height, in a row of this size."""
        # One level lower, there are 8 times as many blocks to rank, and an eighth of the items to
        # gather. Equating the two costs in `_cheapest_block_height` gives this k.
        return min(size, size * FANOUT // (tuning.GATHERED_ITEM_COST * FANOUT ** (2 * self.height)))


class TopScores(NamedTuple):
    """The items with the highest Gumbel scores, from the highest down."""

    indices: Array
    scores: Array  # log(mass) plus Gumbel noise, and -inf for a zero weight
    remainders: Array  # the scores' rounding errors, which hold the noise of very low scores


def gumbel_top_k_indices(
    seed: Seed, row_number: Array, tree: WeightTree, k: int, ranking: Ranking | None = None
) -> tuple[Array, Array]:
    """Draw k distinct indices from one row. Return them in order, and the row's fault code.

    Slots after the last drawable item hold `BAD_INDEX`, as do all slots of a bad row. `row_number`
    gives each row of a batch its own noise.
    """
    _, drawable = _count_items(tree)
    is_drawn = lax.iota(np.int32, k) < jnp.where(is_valid_total(tree.total), drawable, 0)
    indices = jnp.where(
        is_drawn, _top_k_of_row(seed, row_number, tree, k, ranking).indices, BAD_INDEX
    )
    return indices, _row_faults(tree, k)


@compiled()
def report_distinct_draw(weights: Weights, k: int) -> Report:
    """Report the worst fault that `gumbel_top_k_indices` would find, without drawing."""
    return report_worst(_row_faults(build_tree(weights), k))


def _row_faults(tree: WeightTree, k: int) -> Array:
    faults = tree.faults()
    _, drawable = _count_items(tree)
    return jnp.maximum(faults, fault_where(drawable < k, Fault.TOO_FEW))


def gumbel_top_k(seed: Seed, tree: WeightTree, k: int) -> TopScores:
    """The k highest Gumbel scores of each row and their items, as `[*batch, k]` arrays."""
    return map_rows(
        lambda row_number, row: _top_k_of_row(seed, row_number, row, k), tree.row_max.shape, tree
    )


def _top_k_of_row(
    seed: Seed, row_number: Array, tree: WeightTree, k: int, ranking: Ranking | None = None
) -> TopScores:
    """Rank one row by arrival times, or by log scores if it has too few heavy items."""
    ranking = ranking or Ranking.plan(tree.weights.size, k)
    # The weights alone choose the method. A choice that looked at the noise would bias the draws.
    heavy_items, drawable = _count_items(tree)
    needs_log_scores = heavy_items < jnp.minimum(ranking.k, drawable)
    by_time = _top_k_by_arrival_time(seed, row_number, tree, k, ranking)

    def with_log_scores() -> TopScores:
        def rank(seed: Seed, row_number: Array, tree: WeightTree) -> TopScores:
            return _top_k_by_log_score(seed, row_number, tree, k, ranking)

        # XLA reserves this branch's memory in every call, so long rows take turns to use it.
        is_long = tree.weights.size >= tuning.MIN_LENGTH_TO_RANK_ALONE
        is_ranking_static = isinstance(ranking.k, int)  # `rank` must not close over a tracer
        if is_long and is_ranking_static and not is_multi_device((seed, tree)):
            rank = jax.custom_batching.sequential_vmap(rank)
        by_log_score = rank(seed, row_number, tree)
        return jax.tree.map(lambda a, b: jnp.where(needs_log_scores, a, b), by_log_score, by_time)

    # Log scores are slower, so they are computed only if some lane needs them.
    return lax.cond(in_any_lane(needs_log_scores), with_log_scores, lambda: by_time)


@jax.jit  # so that it is traced once for all its callers
def _count_items(tree: WeightTree) -> tuple[Array, Array]:
    """Count each row's heavy items, and its drawable items, which have a non-zero weight.

    To read the row only once, the two counts share an int32, with the heavy items in its upper 16
    bits. They are separated after sums of 64 items, before either half can overflow.
    """

    def tally(values: Array) -> Array:
        coarse, _ = tree.weights.with_values(values).log_mass(tree.row_max[..., None])
        return ((coarse > _MIN_HEAVY_LOG_MASS).astype(np.int32) << 16) | (coarse > -np.inf)

    counts = sum_blocks(sum_blocks(tree.weights.values, tally))
    return (counts >> 16).sum(-1, dtype=np.int32), (counts & 0xFFFF).sum(-1, dtype=np.int32)


def _exponential_noise(seed: Seed, row_number: Array, nodes: Array, height: int) -> Array:
    """A standard exponential for each of the tree's `nodes` at `height`. Items have height 0."""
    high, low, _, _ = random_words(seed, Purpose.GUMBEL, nodes, row_number, height)
    return standard_exponential(high, low)


def _top_k_by_arrival_time(
    seed: Seed, row_number: Array, tree: WeightTree, k: int, ranking: Ranking
) -> TopScores:
    """Find the first k items to arrive, in float32.

    A block is the items under one node of the tree. It arrives when its first item does, at a time
    that is exponential with the block's mass as its rate. The first k items lie in the first k
    blocks, so the blocks are ranked first. At height 0, each block is one item.
    """
    weights, height = tree.weights, ranking.height
    masses = tree.levels[height - 1] if height else weights.mass(tree.row_max)
    inverse_times = materialize(
        masses / _exponential_noise(seed, row_number, counters(masses.shape), height)
    )
    earliest = _ranked(seed, row_number, ranking, ranking.block_count, inverse_times, k)
    times = 1 / gather_clipped(inverse_times, earliest)
    if height:
        width = FANOUT**height
        items = earliest[:, None] * width + lax.iota(np.int32, width)
        masses = tree.rescale(gather_clipped(weights.values, items))
        is_in_row = (items >= 0) & (items < weights.size)  # an index past the end may overflow
        fresh_times = materialize(
            _exponential_noise(seed, row_number, items, height=0) / jnp.where(is_in_row, masses, 0)
        )
        # The exponential distribution is memoryless, so the delays after a block's first arrival
        # are independent of its time, and can be taken from fresh arrival times.
        delays = jnp.where(
            fresh_times < np.inf, fresh_times - fresh_times.min(axis=1, keepdims=True), np.inf
        )
        times = (times[:, None] + delays).ravel()
        order = top_k(-times, k)
        earliest, times = gather_clipped(items.ravel(), order), gather_clipped(times, order)
    return TopScores(earliest, -jnp.log(times), jnp.zeros_like(times))


def top_k_with_random_ties(
    seed: Seed, row_number: Array, scores: Array, k: int, *tie_breakers: Array
) -> Array:
    """Like `top_k`, but for a large k, ties between float32 scores do not favour lower indices."""
    ranking = Ranking.plan(len(scores), k)
    return _ranked(seed, row_number, ranking, len(scores), scores, k, *tie_breakers)


def _ranked(
    seed: Seed,
    row_number: Array,
    ranking: Ranking,
    unpadded_length: int | Array,
    scores: Array,
    k: int,
    *tie_breakers: Array,
) -> Array:
    """The indices of the k highest scores, with ties broken as `ranking` says.

    To break ties at random, whole blocks of scores are shuffled first, which is nearly free. Within
    a block the lower index still wins, but two items of one block tie as seldom as any two items of
    a short row.
    """
    if ranking.shuffles_ties is False or k < _MIN_K_FOR_RANDOM_TIES:
        return top_k(scores, k, *tie_breakers)
    blocks, tie_seed = len(scores) // _TIE_BLOCK, derive_seed(seed, Purpose.TIE, row_number)
    places = counters((blocks,))
    if ranking.shuffles_ties is True and unpadded_length == len(scores):
        order = shuffle_static(tie_seed, blocks, places)
    else:  # the blocks of padding stay where they are, and a shuffle of one block moves nothing
        moved = as_word(jnp.where(ranking.shuffles_ties, unpadded_length // _TIE_BLOCK, 1))
        inside = uint64.from_word(jnp.minimum(places, moved - 1))
        order = shuffle(tie_seed, uint64.from_word(moved), inside).low
        order = materialize(jnp.where(places < moved, order, places).astype(np.int32))

    def shuffled(values: Array) -> Array:
        whole_blocks = values[: blocks * _TIE_BLOCK].reshape(blocks, _TIE_BLOCK)
        return jnp.concatenate(
            [gather_clipped(whole_blocks, order).ravel(), values[blocks * _TIE_BLOCK :]]
        )

    best = top_k(shuffled(scores), k, *map(shuffled, tie_breakers))
    # Map the indices back to the unshuffled row. The padding is for a short last block, which was
    # not moved.
    moved_by = jnp.pad((order - lax.iota(np.int32, blocks)) * _TIE_BLOCK, (0, 1))
    return best + gather_clipped(materialize(moved_by), best >> _TIE_BLOCK_BITS)


def _cheapest_block_height(size: int, k: int) -> int:
    """The height of the blocks for which `_top_k_by_arrival_time` does the least work."""

    def cost(height: int) -> float:
        width = FANOUT**height
        return (size / width + tuning.GATHERED_ITEM_COST * k * width) if height else size

    return min(range(tree_depth(size)), key=cost)


def _top_k_by_log_score(
    seed: Seed, row_number: Array, tree: WeightTree, k: int, ranking: Ranking
) -> TopScores:
    """Find the k highest Gumbel scores, in double-float arithmetic.

    In one float32, a very low log-mass, such as a logit masked with -1e9, would round the noise
    away. Here the noise survives in the remainder, which breaks ties between the rounded scores.
    """
    weights, origin = tree.weights, tree.row_max
    if weights.is_log:
        origin = jnp.where(abs(origin) <= _LARGEST_ORIGIN, origin, 0)
    coarse, fine = weights.log_mass(origin)
    gumbel = -jnp.log(_exponential_noise(seed, row_number, counters((weights.size,)), height=0))
    scores, remainders = two_sum(coarse, materialize(fine + gumbel))
    order = _ranked(seed, row_number, ranking, ranking.size, scores, k, remainders)
    # Whatever the origin was, the scores are returned relative to the row maximum.
    from_row_max, rounding_error = two_sum(
        gather_clipped(scores, order), (origin - tree.row_max).astype(np.float32)
    )
    return TopScores(
        order, *two_sum(from_row_max, rounding_error + gather_clipped(remainders, order))
    )


def require_enough_items(k: int, size: int) -> None:
    if k > size:
        raise ValueError(f"cannot draw {k} of {size} items without replacement")


def locate_distinct_fault(weights: Weights, k: int, fault: Fault) -> str:
    """The end of the error message for a draw without replacement, which says where `fault` is."""
    if fault != Fault.TOO_FEW:
        return weights.locate(fault)
    drawable = weights.count_drawable()
    row = first_true_index(drawable < k)
    return f": {k} were asked for, and {drawable[row]} are drawable{describe_index('in row', row)}"
