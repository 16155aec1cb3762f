"""`Weighted` for a loader on the host, whose weights may have a new length in every epoch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._src.algorithms.gumbel_top_k import Ranking
from jaxsample._src.backend import tuning
from jaxsample._src.backend.indexing import padded_size
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample.streams._simple_orders import Weighted


class PaddedWeighted(Weighted):
    """The same indices as `Weighted`, from a NumPy vector that is padded with zero weights.

    The true sizes are pytree children rather than shapes, so a new size compiles only if its padded
    size is new too. Zeros change no sum of a tree, so the draws are the same to the last bit.
    """

    def _pad(self, row: Weights, distinct: int) -> tuple[Weights, int]:
        """Pad the weights and the number of distinct draws, and record the true sizes."""
        fitting = (capacity for capacity in tuning.WEIGHTS_CAPACITIES if capacity >= row.size)
        capacity = next(fitting, padded_size(row.size))
        self._unpadded_size = jnp.int32(row.size)
        if distinct:
            self._ranking = Ranking.plan(row.size, distinct)
            distinct = padded_size(distinct)
            if capacity <= tuning.MAX_CHEAPLY_RANKED_LENGTH:
                distinct = max(distinct, self._ranking.most_draws(capacity))
        padded = jax.tree.map(lambda values: np.pad(values, (0, capacity - row.size)), row)
        padded.values[row.size :] = row.zero
        return padded, distinct

    def _plan_ranking(self) -> Ranking:
        shuffles_ties = self._ranking.shuffles_ties & (self._order_version > 1)
        return dataclasses.replace(self._ranking, shuffles_ties=shuffles_ties)
