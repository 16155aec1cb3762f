"""Weights or logits inside compiled code: rescaling them, and finding bad values."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.export import exportable
from jaxsample._src.checks.faults import Fault, describe_place, fault_where, first_place
from jaxsample._src.numerics.derivatives import with_derivatives_of
from jaxsample._src.numerics.double_float import two_sum
from jaxsample._src.numerics.float_bits import (
    binary_exponent,
    divide_by_power_of_two,
    is_negative,
    power_of_two,
)

_LN2_COARSE = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_FINE = math.log(2) - _LN2_COARSE
_FLOAT32 = np.finfo(np.float32)


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """Unchecked, unnormalised weights or logits, with categories on the last axis."""

    values: Any
    residual: Any = None  # what narrowing took from float64 logits
    is_log: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def size(self) -> int:
        return self.values.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1]

    def with_values(self, values: Any) -> "Weights":
        """Some of the values, read the same way."""
        return Weights(values, None, self.is_log)

    def take(self, indices: Array) -> "Weights":
        """The items at `[*batch, k]` indices."""
        return jax.tree.map(lambda x: jnp.take_along_axis(x, indices, -1, mode="clip"), self)

    def row_max(self) -> Array:
        """The largest value of each row, which sets the row's scale."""
        if not self.is_log and self.values.dtype.kind in "biu":  # whose sums cannot overflow
            return _widen(jnp.ones_like(self.values[..., 0]))
        return _widen(lax.stop_gradient(self.values)).max(axis=-1)

    def mass(self, row_max: Array) -> Array:
        """float32 weights, scaled so that no sum overflows. `peak` broadcasts against values.

        A bad value gives a mass that is not finite, which `faults` finds in the row's total.
        """
        values = _widen(self.values)
        if self.is_log:
            return jnp.exp((values - jnp.where(jnp.isinf(row_max), 0, row_max)).astype(np.float32))
        if self.values.dtype.kind in "biu":  # never subnormal
            scaled = values * power_of_two(-binary_exponent(row_max), values.dtype)
            return jnp.where(self.values < 0, -np.inf, scaled.astype(np.float32))
        scaled = divide_by_power_of_two(values, binary_exponent(row_max)).astype(np.float32)
        return jnp.where(is_negative(values), -np.inf, scaled)

    def split(self) -> tuple[Array, Array]:
        """Each weight as its own `mass`, and the power of two that this leaves out."""
        values = _widen(self.values)
        return self.mass(lax.stop_gradient(values)), binary_exponent(values).astype(np.int32)

    def log_mass(self, row_max: Array) -> tuple[Array, Array]:
        """The logarithm of `mass` as two float32 terms, whose sum is precise at any depth."""
        values = _widen(self.values)
        if self.is_log:
            coarse, fine = two_sum(values, -jnp.where(jnp.isinf(row_max), 0, row_max))
            if coarse.dtype != np.float32:
                coarse, lost = split_logits(coarse, jnp)
                fine = fine.astype(np.float32) + lost
            return coarse, fine if self.residual is None else fine + self.residual
        mantissa, exponent = self.split()
        octaves = (exponent - binary_exponent(row_max)).astype(np.float32)
        drawable = mantissa > 0
        fine = jnp.log(jnp.where(drawable, mantissa, 1)) + octaves * _LN2_FINE
        return jnp.where(drawable, octaves * _LN2_COARSE, -np.inf), fine

    def log_scale(self, own_max: Array, row_max: Array) -> Array:
        """What to add to log-masses on the scale of `own_peak`, to put them on that of `peak`."""
        if self.is_log:
            return split_logits(own_max - row_max, jnp)[0]
        return (binary_exponent(own_max) - binary_exponent(row_max)).astype(np.float32) * math.log(
            2
        )

    def log_probs(self, row_max: Array, total: Array, indices: Array | None = None) -> Array:
        """Of all items, or of `[*batch, k]` indices. NaN in a bad row."""
        chosen = self if indices is None else self.take(indices)
        coarse, fine = chosen.log_mass(row_max[..., None])
        return coarse + (fine - jnp.where(is_valid_total(total), jnp.log(total), np.nan)[..., None])

    def total(self, row_max: Array, known: Array) -> Array:
        """The `known` sum of each row's masses, made differentiable in the values."""
        return with_derivatives_of(self.mass(row_max[..., None]).sum(axis=-1), known)

    def without(self, indices: Array) -> "Weights":
        """The same rows, in which `[*batch, k]` indices cannot be drawn."""

        @functools.partial(jnp.vectorize, signature="(n),(k)->(n)")
        def strike(row: Array, indices: Array) -> Array:
            never = -np.inf if self.is_log else 0
            return row.at[indices].set(never, mode="drop", wrap_negative_indices=False)

        return self.with_values(strike(_widen(self.values), indices))

    def faults(self, row_max: Array, total: Array) -> Array:
        """A code for each row, from its peak and the sum of its masses."""
        if self.is_log:
            codes = fault_where(
                jnp.isnan(total), Fault.NAN_LOGIT, fault_where(total == 0, Fault.MASKED_LOGITS)
            )
            return fault_where(row_max == np.inf, Fault.INFINITE_LOGIT, codes)
        codes = fault_where(
            total < 0, Fault.NEGATIVE_WEIGHT, fault_where(total == 0, Fault.ZERO_WEIGHTS)
        )
        codes = fault_where(jnp.isnan(total), Fault.NAN_WEIGHT, codes)
        return fault_where(row_max == np.inf, Fault.INFINITE_WEIGHT, codes)

    def matches(self, fault: Fault) -> np.ndarray:
        """On the host: the items, or for an empty row the rows, that have `fault`."""
        values = np.asarray(self.values).astype(np.float64)
        if fault in (Fault.ZERO_WEIGHTS, Fault.MASKED_LOGITS):
            return np.asarray(self.count_drawable() == 0)
        if fault in (Fault.NAN_WEIGHT, Fault.NAN_LOGIT):
            return np.isnan(values)
        return values < 0 if fault == Fault.NEGATIVE_WEIGHT else values == np.inf

    def count_drawable(self) -> np.ndarray:
        """On the host: how many items of each row can be drawn."""
        values = np.asarray(self.values).astype(np.float64)
        return (values > (-np.inf if self.is_log else 0)).sum(axis=-1)

    def locate(self, fault: Fault, rows: Any = None) -> str:
        """Where `fault` first lies, among `rows` if that mask is given."""
        mask = self.matches(fault)
        whole_row = mask.ndim < self.values.ndim
        if rows is not None:
            mask = mask & (np.asarray(rows) if whole_row else np.asarray(rows)[..., None])
        return describe_place("in row" if whole_row else "at index", first_place(mask))


def is_valid_total(total: Array) -> Array:
    """Whether a row with this sum of masses can be drawn from."""
    return (total > 0) & (total < np.inf)


def split_logits(values: Any, xp: Any) -> tuple[Any, Any]:
    """Wide logits as float32 and a residual. Finite ones stay finite."""
    clipped = xp.where(xp.isinf(values), values, values.clip(_FLOAT32.min, _FLOAT32.max))
    coarse = clipped.astype(np.float32)
    if xp is jnp:  # XLA may drop a conversion that is undone at once
        coarse = lax.optimization_barrier(coarse)
    # Past 2**30 the residual would swamp the noise that is added to it.
    return coarse, xp.where(abs(values) < 2.0**30, values - coarse, 0).astype(np.float32)


def _widen(values: Array) -> Array:
    if values.dtype.itemsize == 8:
        return jnp.asarray(values, np.float64)
    return jnp.asarray(values, np.float32)
