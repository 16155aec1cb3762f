"""`AliasTable`, which prepares weights once so that each later draw costs O(1)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms.alias_pool import MAX_POOL_ITEMS, AliasPool, build_pool
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, in_range
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Report, report_worst
from jaxsample._src.inputs.arguments import read_shape
from jaxsample._src.inputs.arrays import read_indices
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.philox import Purpose, random_words, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.types import ArrayInput, Shape


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AliasTable:
    """One or more distributions, prepared so that a draw costs O(1).

    A table is a frozen pytree, and takes 16 bytes for each item.

    Examples:
        >>> table = js.AliasTable.build(weights=[1, 0, 3])
        >>> table.sample(jax.random.key(0), (2, 5)).shape
        (2, 5)
        >>> table.log_prob(1)
        Array(-inf, dtype=float32)
    """

    _urn: AliasPool  # checkpoints name this field, so it cannot be renamed
    _log_probs: Array

    @classmethod
    def build(
        cls,
        *,
        weights: ArrayInput | None = None,
        logits: ArrayInput | None = None,
        check: Check = True,
    ) -> "AliasTable":
        """Prepare each row of `[*batch, n]` weights or logits, in O(n), for n up to 2**29.

        With `check=False` a bad row draws `iinfo(int32).max` and has NaN log-probabilities.
        """
        rows = read_weights(weights, logits, keeps_tiny=True, max_items=MAX_POOL_ITEMS)
        return enforce("AliasTable.build", _build(rows), check, rows.locate)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """Draw int32 indices of shape `[*sample_shape, *batch]`."""
        return _sample(key, self._urn, read_shape(sample_shape, "sample_shape"))

    def log_prob(self, indices: ArrayInput) -> Array:
        """Return the log-probabilities of `indices`, which broadcast against the batch shape.

        They are differentiable in the weights or logits. An index out of range gives NaN.
        """
        return _log_prob(self._log_probs, read_indices(indices, "indices"))


@compiled()
def _build(weights: Weights) -> tuple[AliasTable, Report]:
    tree = build_tree(weights)
    return AliasTable(build_pool(tree), tree.log_probs(weights)), report_worst(tree.faults())


@compiled("sample_shape", batch_last=True)
def _sample(key: Array, alias_pool: AliasPool, sample_shape: tuple[int, ...]) -> Array:
    seed, draw_numbers = seed_of(key), counters(sample_shape)
    return map_rows(
        lambda row_number, row: materialize(
            row.draw(random_words(seed, Purpose.ALIAS_POOL, draw_numbers, row_number))
        ),
        alias_pool.pool_size.shape,
        alias_pool,
        out_axis=len(sample_shape),
    )


@compiled(batch_last=True)
def _log_prob(log_probs: Array, indices: Array) -> Array:
    shape = jnp.broadcast_shapes(indices.shape, log_probs.shape[:-1])
    rows = jnp.expand_dims(log_probs, range(len(shape) + 1 - log_probs.ndim))
    found = jnp.take_along_axis(rows, jnp.broadcast_to(indices, shape)[..., None], -1, mode="clip")
    return jnp.where(in_range(indices, log_probs.shape[-1]), found[..., 0], np.nan)
