"""A prepared table for many draws from the same weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample import _bits, _tree, _urn
from jaxsample._bits import Purpose
from jaxsample._checks import Check, enforce
from jaxsample._export import exportable
from jaxsample._faults import Report, worst
from jaxsample._inputs import Shape, in_range, read_indices, read_shape
from jaxsample._mesh import compiled
from jaxsample._reading import read_weights
from jaxsample._rows import map_rows
from jaxsample._schedule import settle
from jaxsample._weights import Weights


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AliasTable:
    """One or more distributions, prepared for O(1) draws. A frozen pytree of 16 bytes an item.

    Examples:
        >>> table = js.AliasTable.build(weights=[1, 0, 3])
        >>> table.sample(jax.random.key(0), (2, 5)).shape
        (2, 5)
        >>> table.log_prob(1)
        Array(-inf, dtype=float32)
    """

    _urn: _urn.Urn
    _log_probs: Array

    @classmethod
    def build(cls, *, weights: Any = None, logits: Any = None, check: Check = True) -> "AliasTable":
        """Prepare each row of `[*batch, n]` weights or logits, in O(n), for n up to 2**29.

        With `check=False` a bad row draws `iinfo(int32).max` and has NaN log-probabilities.
        """
        rows = read_weights(weights, logits, deep=True, most=_urn.MAX_SIZE)
        return enforce("AliasTable.build", _build(rows), check, rows.locate)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """Draw int32 indices of shape `[*sample_shape, *batch]`."""
        return _sample(key, self._urn, read_shape(sample_shape, "sample_shape"))

    def log_prob(self, indices: Any) -> Array:
        """The log-probabilities of `indices`, which broadcast against the batch shape.

        They are differentiable in the weights or logits. An index out of range gives NaN.
        """
        return _look_up(self._log_probs, read_indices(indices, "indices"))


@compiled()
def _build(weights: Weights) -> tuple[AliasTable, Report]:
    tree = _tree.build(weights)
    return AliasTable(_urn.build(tree), tree.log_probs(weights)), worst(tree.faults())


@compiled("sample_shape", batch_last=True)
def _sample(key: Array, urn: _urn.Urn, sample_shape: tuple[int, ...]) -> Array:
    seed, draws = _bits.seed_of(key), _bits.counters(sample_shape)
    return map_rows(
        lambda number, row: settle(row.draw(_bits.words(seed, Purpose.URN, draws, number))),
        urn.pool_size.shape,
        urn,
        out_axis=len(sample_shape),
    )


@compiled(batch_last=True)
def _look_up(log_probs: Array, indices: Array) -> Array:
    shape = jnp.broadcast_shapes(indices.shape, log_probs.shape[:-1])
    rows = jnp.expand_dims(log_probs, range(len(shape) + 1 - log_probs.ndim))
    found = jnp.take_along_axis(rows, jnp.broadcast_to(indices, shape)[..., None], -1, mode="clip")
    return jnp.where(in_range(indices, log_probs.shape[-1]), found[..., 0], np.nan)
