"""Weights or logits inside compiled code: rescaling them, and finding bad values.

Samplers work on masses. A mass is a float32 weight that has been rescaled by its row's maximum, so
that the row's sum neither overflows nor vanishes. Weights are divided by a power of two near the
maximum, which changes no ratio. Logits have the maximum subtracted, and are exponentiated.

An item far below the maximum has a mass that underflows to zero. Code that must still rank such
items, or give their log-probabilities, uses `Weights.log_mass`.

A bad value makes its row's total mass NaN or infinite, so finding faults takes no extra scan of the
values. Only after a fault does the host search for the item that caused it.
"""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.checks.faults import Fault, describe_index, fault_where, first_true_index
from jaxsample._src.numerics.derivatives import with_derivatives_of
from jaxsample._src.numerics.double_float import two_sum
from jaxsample._src.numerics.float_bits import (
    binary_exponent,
    divide_by_power_of_two,
    is_negative,
    power_of_two,
)
from jaxsample._src.types import AnyArray

ArrayT = TypeVar("ArrayT", Array, np.ndarray)

# log(2) is split in two. The coarse part has so few bits that it multiplies an exponent exactly.
_LN2_COARSE = 355 / 512
_LN2_FINE = math.log(2) - _LN2_COARSE
_FLOAT32 = np.finfo(np.float32)


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """Unchecked, unnormalised weights or logits, with categories on the last axis.

    `is_log` says that `values` holds logits. If logits were too precise for float32, `residual` may
    hold their rounding errors, so that each true logit is `values + residual`.
    """

    values: Any
    residual: AnyArray | None = None
    is_log: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def size(self) -> int:
        return self.values.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1]

    @property
    def zero(self) -> float:
        """The value that stands for a weight of zero."""
        return -np.inf if self.is_log else 0

    def with_values(self, values: AnyArray) -> "Weights":
        """Wrap other values as the same kind, weights or logits, with no residual."""
        return dataclasses.replace(self, values=values, residual=None)

    def take(self, indices: Array) -> "Weights":
        """Return the items at `indices`, which have shape `[*batch, k]`."""
        return jax.tree.map(lambda x: jnp.take_along_axis(x, indices, -1, mode="clip"), self)

    def row_max(self) -> Array:
        """Return each row's maximum, which sets the scale of its masses. It has no gradient.

        Integer and boolean weights get 1 instead, because their sums cannot overflow a float32.
        """
        if not self.is_log and self.values.dtype.kind in "biu":
            return _as_float(jnp.ones_like(self.values[..., 0]))
        return _as_float(lax.stop_gradient(self.values)).max(axis=-1)

    def mass(self, row_max: Array) -> Array:
        """Return float32 weights, rescaled by `row_max` so that no sum overflows.

        `row_max` must broadcast against the values. A bad value gives a mass that is not finite,
        such as -inf for a negative weight, which `faults` then finds in the row's total.
        """
        values = _as_float(self.values)
        if self.is_log:
            return jnp.exp((values - jnp.where(jnp.isinf(row_max), 0, row_max)).astype(np.float32))
        if self.values.dtype.kind in "biu":  # an integer is never subnormal
            scaled = values * power_of_two(-binary_exponent(row_max), values.dtype)
            return jnp.where(self.values < 0, -np.inf, scaled.astype(np.float32))
        scaled = divide_by_power_of_two(values, binary_exponent(row_max)).astype(np.float32)
        return jnp.where(is_negative(values), -np.inf, scaled)

    def mass_of(self, values: Array, row_max: Array) -> Array:
        """Return the masses of some of these weights or logits, such as a slice of them."""
        return _traced_once_mass(self.with_values(values), row_max)

    def mantissa_and_exponent(self) -> tuple[Array, Array]:
        """Return a float32 mantissa and an int32 exponent for each weight. Not for logits.

        The weight is `mantissa * 2**exponent`. The mantissa is the weight's mass on its own scale,
        so it is not finite for a bad weight, and not zero for a subnormal one.
        """
        values = _as_float(self.values)
        return self.mass(lax.stop_gradient(values)), binary_exponent(values).astype(np.int32)

    def log_mass(self, row_max: Array) -> tuple[Array, Array]:
        """Return the logarithm of `mass` as two float32 terms, a coarse one and a fine one.

        Their sum is precise even for an item so far below `row_max` that its mass underflows. The
        coarse term is -inf for an item that cannot be drawn.
        """
        values = _as_float(self.values)
        if self.is_log:
            coarse, fine = two_sum(values, -jnp.where(jnp.isinf(row_max), 0, row_max))
            if coarse.dtype != np.float32:
                coarse, error = split_logits(coarse, jnp)
                fine = fine.astype(np.float32) + error
            return coarse, (fine if self.residual is None else fine + self.residual)
        mantissa, exponent = self.mantissa_and_exponent()
        exponent_gap = (exponent - binary_exponent(row_max)).astype(np.float32)
        drawable = mantissa > 0
        fine = jnp.log(jnp.where(drawable, mantissa, 1)) + exponent_gap * _LN2_FINE
        return jnp.where(drawable, exponent_gap * _LN2_COARSE, -np.inf), fine

    def log_scale(self, own_max: Array, row_max: Array) -> Array:
        """Return what to add to log-masses to rescale them from `own_max` to `row_max`."""
        if self.is_log:
            return split_logits(own_max - row_max, jnp)[0]
        exponent_gap = (binary_exponent(own_max) - binary_exponent(row_max)).astype(np.float32)
        return exponent_gap * math.log(2)

    def log_probs(self, row_max: Array, total: Array, indices: Array | None = None) -> Array:
        """Return the log-probabilities of all items, or of those at `[*batch, k]` indices.

        `total` is the sum of each row's masses. A row with a fault gives NaN.
        """
        chosen = self if indices is None else self.take(indices)
        coarse, fine = chosen.log_mass(row_max[..., None])
        return coarse + (fine - jnp.where(is_valid_total(total), jnp.log(total), np.nan)[..., None])

    def differentiable_total(self, row_max: Array, known: Array) -> Array:
        """Return `known`, the sum of each row's masses, made differentiable in the values."""
        return with_derivatives_of(self.mass(row_max[..., None]).sum(axis=-1), known)

    def as_floats(self) -> Array:
        """Return the values as float64 if they have 64 bits, and otherwise as float32."""
        return _as_float(self.values)

    def without(self, indices: Array) -> "Weights":
        """Return the same rows, with a weight of zero for the items at `[*batch, k]` indices.

        An index that is negative or past the end is ignored. The result has no residual.
        """

        @functools.partial(jnp.vectorize, signature="(n),(k)->(n)")
        def exclude_from_row(row: Array, indices: Array) -> Array:
            return row.at[indices].set(self.zero, mode="drop", wrap_negative_indices=False)

        return self.with_values(exclude_from_row(_as_float(self.values), indices))

    def faults(self, row_max: Array, total: Array) -> Array:
        """Return a fault code for each row, from its maximum and the sum of its masses."""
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

    def fault_mask(self, fault: Fault) -> np.ndarray:
        """Return a mask of the items that have `fault`. Runs on the host.

        If the fault is that a row has nothing to draw, the mask has one entry for each row.
        """
        values = np.asarray(self.values).astype(np.float64)
        if fault in (Fault.ZERO_WEIGHTS, Fault.MASKED_LOGITS):
            return np.asarray(self.count_drawable() == 0)
        if fault in (Fault.NAN_WEIGHT, Fault.NAN_LOGIT):
            return np.isnan(values)
        return values < 0 if fault == Fault.NEGATIVE_WEIGHT else values == np.inf

    def count_drawable(self) -> np.ndarray:
        """Count the items of each row that can be drawn. Runs on the host."""
        values = np.asarray(self.values).astype(np.float64)
        return (values > (-np.inf if self.is_log else 0)).sum(axis=-1)

    def locate(self, fault: Fault, rows: AnyArray | None = None) -> str:
        """Return the end of an error message, which says where `fault` first occurs.

        `rows` is a mask of the rows to search, or None for all of them. Runs on the host.
        """
        mask = self.fault_mask(fault)
        whole_row = mask.ndim < self.values.ndim
        if rows is not None:
            mask = mask & (np.asarray(rows) if whole_row else np.asarray(rows)[..., None])
        return describe_index("in row" if whole_row else "at index", first_true_index(mask))


# A tree reads many slices of one shape, which then share a trace.
_traced_once_mass = jax.jit(lambda weights, row_max: weights.mass(row_max))


@jax.jit
def unscaled_mass(weights: Array) -> Array:
    """Return `Weights(weights).mass(1)` for floating-point weights, in fewer operations."""
    values = _as_float(weights)
    return jnp.where(is_negative(values), -np.inf, values.astype(np.float32))


def is_valid_total(total: Array) -> Array:
    """Return whether a row with this sum of masses can be drawn from."""
    return (total > 0) & (total < np.inf)


def split_logits(values: ArrayT, xp: ModuleType) -> tuple[ArrayT, ArrayT]:
    """Round logits to float32, and return them with their rounding errors.

    A finite logit beyond float32's range is clipped, so that it stays finite. `xp` is `numpy` or
    `jax.numpy`, whichever holds the values.
    """
    clipped = xp.where(xp.isinf(values), values, values.clip(_FLOAT32.min, _FLOAT32.max))
    coarse = clipped.astype(np.float32)
    if xp is jnp:
        # XLA may skip a conversion that is undone at once, which would make the errors zero.
        coarse = lax.optimization_barrier(coarse)
    # Past 2**30 the error is dropped, because it would swamp the Gumbel noise that is added to it.
    return coarse, xp.where(abs(values) < 2.0**30, values - coarse, 0).astype(np.float32)


def _as_float(values: Array) -> Array:
    """Convert 64-bit values to float64, and all others to float32."""
    if values.dtype.itemsize == 8:
        return jnp.asarray(values, np.float64)
    return jnp.asarray(values, np.float32)
