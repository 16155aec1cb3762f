"""`Weighted` for a loader on the host, whose weights may have a new length in every epoch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms.alias_pool import MAX_POOL_ITEMS, pool_from_weights
from jaxsample._src.algorithms.gumbel_top_k import (
    Ranking,
    gumbel_top_k_indices,
    locate_distinct_fault,
    report_distinct_draw,
    require_enough_items,
)
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend import tuning
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped, padded_size
from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.checks.enforce import enforce
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.philox import Purpose, random_words, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._base import ORDER_VERSION, Stream


class PaddedWeighted(Stream):
    """The same indices as `Weighted`, from a vector that is padded with zero weights.

    The true sizes are pytree children rather than shapes, so a new size compiles only if its padded
    size is new too. Zeros change no sum of a tree, so the draws are the same to the last bit.
    """

    static = ("_distinct", "_order_version")

    def __init__(self, key: int, length: int, weights: np.ndarray, replace: bool) -> None:
        super().__init__(key, length)
        row = read_weights(
            weights, keeps_tiny=not replace, max_items=MAX_POOL_ITEMS if replace else MAX_ITEMS
        )
        self._order_version = ORDER_VERSION
        # `_distinct` is the padded number of draws without replacement, or 0 with replacement.
        if replace:
            self._distinct, self._size = 0, jnp.int32(row.size)
            outcome = pool_from_weights(_padded(row), self._size)
            self._pool = enforce("streams.Weighted", outcome, check=True, locate=row.locate)
            return
        require_enough_items(length, row.size)
        padded = _padded(row)
        self._weights = enforce(
            "streams.Weighted",
            (padded, report_distinct_draw(padded, length)),
            check=True,
            locate=lambda fault: locate_distinct_fault(row, length, fault),
        )
        self._ranking = Ranking.plan(row.size, length)
        # Ranking by blocks takes time in proportion to the number of draws, so it is padded little.
        ranks_all = not self._ranking.height and padded.size <= tuning.MAX_WHOLLY_RANKED_LENGTH
        self._distinct = padded.size if ranks_all else padded_size(length)

    def prepare(self, epoch: Array, key: Array) -> Array:
        if not self._distinct:
            return key
        shuffles_ties = self._ranking.shuffles_ties & (self._order_version > 1)
        ranking = dataclasses.replace(self._ranking, shuffles_ties=shuffles_ties)
        tree = build_tree(self._weights)
        return gumbel_top_k_indices(seed_of(key), as_word(0), tree, self._distinct, ranking)[0]

    def at(self, prepared: Array, position: Wide) -> Array:
        if self._distinct:
            return gather_clipped(prepared, position.low.astype(np.int32))
        words = random_words(seed_of(prepared), Purpose.ALIAS_POOL, *position)
        return self._pool.draw(words, size=self._size)


def _padded(row: Weights) -> Weights:
    fitting = (capacity for capacity in tuning.WEIGHTS_CAPACITIES if capacity >= row.size)
    padding = next(fitting, padded_size(row.size)) - row.size
    padded = jax.tree.map(lambda values: np.pad(values, (0, padding)), row)
    padded.values[row.size :] = row.zero
    return padded
