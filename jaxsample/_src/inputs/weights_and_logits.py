"""Converting users' weights and logits into the form that compiled code takes.

All weights and logits enter the library here. A host array is called wide if its dtype has more
than 32 bits. A plain cast to float32 could overflow its values, flush them to zero, or round away
the differences between large logits. So a wide row is first rescaled by its maximum, in NumPy, and
only then narrowed to float32.

Bad values such as NaN pass through, so that compiled code can report them as faults.
"""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.indexing import MAX_ITEMS
from jaxsample._src.backend.jax_export import is_symbolic
from jaxsample._src.backend.meshes import is_manual
from jaxsample._src.inputs.arrays import read_array
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.rescaled_weights import Weights, split_logits
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.types import AnyArray, ArrayInput, AxisName


def read_reals(value: ArrayInput, name: str) -> AnyArray:
    """Return an array of real numbers. A wide host array becomes float64, or a wider float."""
    values = read_array(value)
    if values.dtype == object:  # big Python integers, and fractions
        return values.astype(np.float64)
    if values.dtype.kind not in "biuf" and not jnp.issubdtype(values.dtype, jnp.floating):
        raise TypeError(f"{name} must be real numbers, got {values.dtype}")
    if _is_wide_on_host(values):
        return values.astype(np.promote_types(values.dtype, np.float64), copy=False)
    return values


def read_narrowed(value: ArrayInput, name: str) -> tuple[AnyArray, np.ndarray | None]:
    """Return real numbers in a dtype that JAX holds, together with their rounding errors.

    Only a wide host array is rounded, and only with x64 off. Otherwise the errors are None.
    """
    values = read_reals(value, name)
    if not _is_wide_on_host(values) or jax.enable_x64.value:
        return values, None
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        residuals = np.where(np.isfinite(values), values - narrow, 0).astype(np.float32)
    if np.isinf(residuals).any():
        raise ValueError(f"{name} holds a number too large for float32, with x64 off")
    return narrow, residuals


def read_weights(
    weights: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    *,
    keeps_tiny: bool = False,
    axis_name: AxisName | None = None,
    max_items: int = MAX_ITEMS,
    keeps_empty_rows: bool = False,
) -> Weights:
    """Convert exactly one of `weights` and `logits`. Each row may be rescaled on its own.

    Args:
        weights: `[*batch, n]` weights, or None.
        logits: `[*batch, n]` logits, or None.
        keeps_tiny: Keep the ratios of items that are too light to matter to a single draw, as
            log-probabilities and draws without replacement need. Wide weights that would underflow
            in float32 are then returned as logits. If any row is bad or all zero they stay
            weights, so that the error message speaks of weights.
        axis_name: The mesh axis along which each row is split, if there is one.
        max_items: The largest n that is allowed.
        keeps_empty_rows: A row of zeros is no error for the caller, so it need not stop weights
            from being returned as logits.
    """
    values, is_log = read_weights_or_logits(weights, logits, max_items)
    if _is_wide_on_host(values):
        with np.errstate(all="ignore"):  # bad values are reported later, as faults
            if is_log:
                return _narrow_logits(values, keeps_tiny)
            return _narrow_weights(values, keeps_tiny, keeps_empty_rows)
    if is_log and _has_large_integer_dtype(values):
        gaps = _gaps_below_max(values, axis_name)
        if gaps.dtype.itemsize == 8:
            return Weights(-gaps.astype(np.float64), is_log=True)
        if not keeps_tiny:
            return Weights(-gaps.astype(np.float32), is_log=True)
        # A float32 holds 24 bits. If a gap needs more, its lowest 8 bits go into the residual.
        low_bits = (gaps & np.uint32(255)) * ((gaps >> np.uint32(24)) > 0).astype(np.uint32)
        coarse = -(gaps - low_bits).astype(np.float32)
        return Weights(coarse, residual=-low_bits.astype(np.float32), is_log=True)
    return Weights(values, is_log=is_log)


def _has_large_integer_dtype(values: AnyArray) -> bool:
    """Return whether the dtype holds integers that float32 would round."""
    return values.dtype.kind in "iu" and values.dtype.itemsize >= 4


@default_promotion()
def _gaps_below_max(logits: AnyArray, axis_name: AxisName | None = None) -> AnyArray:
    """Return exactly how far each integer logit lies below its row's maximum.

    Converting large logits to floats first would round these gaps away. A signed subtraction may
    wrap, but its result is right when read as unsigned.
    """
    row_max = logits.max(axis=-1, keepdims=True)
    if axis_name is not None and is_manual(axis_name):  # each shard holds only a part of the row
        row_max = lax.pmax(row_max, axis_name)
    gaps = row_max - logits
    return gaps if gaps.dtype == object else gaps.astype(f"uint{8 * logits.dtype.itemsize}")


def read_integer_masses(weights: ArrayInput | None, logits: ArrayInput | None) -> Wide | None:
    """Scale each wide host row to integers whose sum is below 2**62, but at least about half that.

    Returns None for input that is not wide. Resampling needs this precision: with float32 masses,
    an item whose expected count is exactly 3 could fall just short of it.
    """
    values, is_log = read_weights_or_logits(weights, logits)
    if not _is_wide_on_host(values):
        return None
    with np.errstate(all="ignore"):  # the caller finds bad rows through `read_weights`
        row_max = values.max(axis=-1, keepdims=True)
        masses = np.exp(values - row_max) if is_log else np.ldexp(values, -np.frexp(row_max)[1])
        _, exponent = np.frexp(masses.sum(axis=-1, keepdims=True))
        return uint64.from_ints(np.ldexp(masses, 62 - exponent))


def read_unscaled(weights: ArrayInput) -> tuple[AnyArray, np.ndarray | np.int32]:
    """Return weights as `(values, exponents)`, where each weight is `value * 2**exponent`.

    Wide weights get an exponent each, so they keep their range without sharing a row's scale. Other
    weights are returned as they are, with an exponent of zero.
    """
    values = read_reals(weights, "weights")
    if not _is_wide_on_host(values):
        return values, np.int32(0)
    mantissas, exponents = np.frexp(values.astype(np.float64))
    return mantissas.astype(np.float32), exponents


def read_ragged(weights: ArrayInput, rows: AnyArray, row_count: int) -> Weights:
    """Convert a flat vector of weights, in which `rows[i]` is the row that weight i belongs to.

    Wide weights are rescaled by the largest finite magnitude in their own row.
    """
    values = read_reals(weights, "weights")
    if not _is_wide_on_host(values):
        return Weights(values)
    row_max = np.zeros(row_count, values.dtype)
    np.fmax.at(row_max, rows, np.where(np.isinf(values), 0, abs(values)))
    scaled = np.ldexp(values, -np.frexp(row_max)[1][rows])
    # A tiny negative weight would round to zero, and so escape the check.
    return Weights(np.where(values < 0, -1, scaled).astype(np.float32))


def read_weights_or_logits(
    weights: ArrayInput | None, logits: ArrayInput | None, max_items: int = MAX_ITEMS
) -> tuple[AnyArray, bool]:
    """Return whichever argument was given, without narrowing it, and whether it is `logits`.

    The last axis may have up to `max_items` categories. Wide integer logits are shifted to a row
    maximum of zero before they become floats.
    """
    if (weights is None) == (logits is None):
        raise TypeError("pass exactly one of weights= and logits=")
    is_log = weights is None
    name = "logits" if is_log else "weights"
    given: Any = logits if is_log else weights  # mypy cannot see that it is not None
    values = read_array(given)
    if values.ndim == 0 or is_symbolic(values.shape[-1]) or not 0 < values.shape[-1] <= max_items:
        raise ValueError(
            f"{name} must have at least 1 and at most {max_items} categories on the last axis, "
            f"got shape {values.shape}"
        )
    if isinstance(logits, list) and values.dtype == np.float64 and (values >= 2.0**63).any():
        # NumPy rounds a list to float64 if it has integers both above and below 2**63.
        values = np.array(logits, object)
    if is_log and _is_wide_on_host(values) and _are_all_integers(values):
        return -_gaps_below_max(values).astype(np.float64), True
    return read_reals(values, name), is_log


def _are_all_integers(values: AnyArray) -> bool:
    if values.dtype == object:
        return all(isinstance(x, int) for x in np.asarray(values).flat)
    return values.dtype.kind in "iu"


def _is_wide_on_host(values: AnyArray) -> TypeGuard[np.ndarray]:
    """Return whether this is a NumPy array of more than 32 bits an item, or of objects."""
    return isinstance(values, np.ndarray) and values.dtype.itemsize > 4


def _narrow_weights(values: np.ndarray, keeps_tiny: bool, keeps_empty_rows: bool) -> Weights:
    """Rescale wide weights by row, and round them to float32. See `read_weights` for the flags."""
    row_max = np.fmax.reduce(values, axis=-1, keepdims=True)
    if np.isinf(row_max).any():
        row_max = values.max(axis=-1, keepdims=True, where=np.isfinite(values), initial=0)
    # Scaling by a power of two changes no ratio, so float32 and float64 input give the same draws.
    # The shift brings the maximum into [1, 2), but is capped so that 2**shift stays finite.
    shift = np.minimum(1 - np.frexp(row_max)[1], np.finfo(values.dtype).maxexp - 1)
    narrow = np.empty(values.shape, np.float32)
    np.multiply(values, np.ldexp(values.dtype.type(1), shift), out=narrow, casting="same_kind")
    if not values.min(initial=0) >= 0:  # some weight is negative or NaN
        narrow[values < 0] = -1  # a tiny negative weight must not pass for zero
    elif keeps_tiny and _has_underflowed(narrow, values):
        is_valid = np.isfinite(values).all() and (keeps_empty_rows or (row_max > 0).all())
        if is_valid:
            return _narrow_logits(np.log(values), keeps_tiny)
    return Weights(narrow)


def _has_underflowed(narrow: np.ndarray, values: np.ndarray) -> bool:
    """Return whether any non-zero weight in `values` became subnormal or zero in `narrow`."""
    return bool(np.count_nonzero(narrow >= np.finfo(np.float32).tiny) < np.count_nonzero(values))


def _narrow_logits(values: np.ndarray, keeps_tiny: bool) -> Weights:
    """Shift each row of wide logits to a maximum of zero, and round them to float32.

    With `keeps_tiny`, the rounding errors are kept as the residual, and finite logits stay finite.
    The same is done if a row's maximum is not finite, as such a row cannot be shifted.
    """
    row_max = np.fmax.reduce(values, axis=-1, keepdims=True)
    values = values - np.where(np.isfinite(row_max), row_max, 0)
    if not keeps_tiny and np.isfinite(row_max).all():
        return Weights(values.astype(np.float32), is_log=True)
    return Weights(*split_logits(values, np), is_log=True)
