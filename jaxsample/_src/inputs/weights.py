"""The one way in for weights and logits.

64-bit values on the host are narrowed here, after rescaling, so that they keep their meaning.
"""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.export import is_symbolic
from jaxsample._src.backend.indexing import MAX_ITEMS
from jaxsample._src.backend.meshes import is_manual
from jaxsample._src.inputs.arrays import read_array
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.numerics.weights import Weights, split_logits
from jaxsample._src.types import AnyArray


def read_reals(value: Any, name: str) -> AnyArray:
    """Real numbers of any shape. On the host, those wider than 32 bits become floats."""
    values = read_array(value)
    if values.dtype == object:  # big Python integers, and fractions
        return values.astype(np.float64)
    if values.dtype.kind not in "biuf" and not jnp.issubdtype(values.dtype, jnp.floating):
        raise TypeError(f"{name} must be real numbers, got {values.dtype}")
    if _is_wide(values):
        return values.astype(np.promote_types(values.dtype, np.float64), copy=False)
    return values


def read_narrowed(value: Any, name: str) -> tuple[AnyArray, np.ndarray | None]:
    """Real numbers in a dtype that JAX holds, and what narrowing took from them, if it was done."""
    values = read_reals(value, name)
    if not _is_wide(values) or jax.enable_x64.value:
        return values, None
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        residuals = np.where(np.isfinite(values), values - narrow, 0).astype(np.float32)
    if np.isinf(residuals).any():
        raise ValueError(f"{name} holds a number too large for float32, with x64 off")
    return narrow, residuals


def read_weights(
    weights: Any = None,
    logits: Any = None,
    *,
    keeps_tiny: bool = False,
    axis_name: Any = None,
    most: int = MAX_ITEMS,
    keeps_empty_rows: bool = False,
) -> Weights:
    """Read exactly one of `weights` and `logits`, each row on its own scale.

    With `keeps_tiny`, float64 items that are too light to matter to one draw keep their ratios too,
    as log-probabilities and draws without replacement need. Such weights come back as logits.
    If a row is all zero they stay weights, so that its error speaks of weights; `keeps_empty_rows`
    says that such a row is no error.
    """
    values, is_log = read_rows(weights, logits, most)
    if _is_wide(values):
        with np.errstate(all="ignore"):  # bad values pass through, to be reported by name
            if is_log:
                return _narrow_logits(values, keeps_tiny)
            return _narrow_weights(values, keeps_tiny, keeps_empty_rows)
    if is_log and _are_large_integers(values):
        gaps = _gaps(values, axis_name)
        if gaps.dtype.itemsize == 8:
            return Weights(-gaps.astype(np.float64), None, True)
        if not keeps_tiny:
            return Weights(-gaps.astype(np.float32), None, True)
        # A float32 holds 24 bits, so the lowest 8 of a larger gap go into the residual.
        lowest = (gaps & np.uint32(255)) * (gaps >> np.uint32(24) > 0).astype(np.uint32)
        return Weights(-(gaps - lowest).astype(np.float32), -lowest.astype(np.float32), True)
    return Weights(values, None, is_log)


def _are_large_integers(values: AnyArray) -> bool:
    return values.dtype.kind in "iu" and values.dtype.itemsize >= 4


@default_promotion()
def _gaps(logits: AnyArray, axis_name: Any = None) -> AnyArray:
    """How far integers lie below their row's largest, which floats would round. None overflows."""
    top = logits.max(axis=-1, keepdims=True)
    if is_manual(axis_name):  # each shard holds only a part of the row
        top = lax.pmax(top, axis_name)
    gaps = top - logits
    return gaps if gaps.dtype == object else gaps.astype(f"uint{8 * logits.dtype.itemsize}")


def read_integer_masses(weights: Any, logits: Any) -> Wide | None:
    """Wide rows as integers that add up to just under 2**62, or None for any others.

    In float32, ten times 0.3 would fall short of 3.
    """
    values, is_log = read_rows(weights, logits)
    if not _is_wide(values):
        return None
    with np.errstate(all="ignore"):  # bad rows are found from their float32 form
        row_max = values.max(axis=-1, keepdims=True)
        masses = np.exp(values - row_max) if is_log else np.ldexp(values, -np.frexp(row_max)[1])
        _, exponent = np.frexp(masses.sum(axis=-1, keepdims=True))
        return uint64.from_ints(np.ldexp(masses, 62 - exponent))


def read_unscaled(weights: Any) -> tuple[Any, Any]:
    """Weights that share no scale, as `values * 2**exponents`."""
    values = read_reals(weights, "weights")
    if not _is_wide(values):
        return values, np.int32(0)
    mantissas, exponents = np.frexp(values.astype(np.float64))
    return mantissas.astype(np.float32), exponents


def read_ragged(weights: Any, rows: Any, row_count: int) -> Weights:
    """A vector of weights, each on the scale of the row that `rows` names for it."""
    values: Any = read_reals(weights, "weights")
    if not _is_wide(values):
        return Weights(values)
    peaks = np.zeros(row_count, values.dtype)
    np.fmax.at(peaks, rows, np.where(np.isinf(values), 0, abs(values)))
    scaled = np.ldexp(values, -np.frexp(peaks)[1][rows])
    return Weights(np.where(values < 0, -1, scaled).astype(np.float32))


def read_rows(weights: Any, logits: Any, most: int = MAX_ITEMS) -> tuple[AnyArray, bool]:
    """Whichever of the two was given, at its own precision, and whether it is logits."""
    if (weights is None) == (logits is None):
        raise TypeError("pass exactly one of weights= and logits=")
    is_log = weights is None
    name = "logits" if is_log else "weights"
    values = read_array(logits if is_log else weights)
    if values.ndim == 0 or is_symbolic(values.shape[-1]) or not 0 < values.shape[-1] <= most:
        raise ValueError(
            f"{name} must have at least 1 and at most {most} categories on the last axis, "
            f"got shape {values.shape}"
        )
    if isinstance(logits, list) and values.dtype == np.float64 and (values >= 2.0**63).any():
        values = np.array(logits, object)  # NumPy rounds integers on both sides of 2**63
    if is_log and _is_wide(values) and _are_all_integers(values):
        return -_gaps(values).astype(np.float64), True
    return read_reals(values, name), is_log


def _are_all_integers(values: AnyArray) -> bool:
    if values.dtype == object:
        return all(isinstance(x, int) for x in np.asarray(values).flat)
    return values.dtype.kind in "iu"


def _is_wide(values: AnyArray) -> TypeGuard[np.ndarray]:
    return isinstance(values, np.ndarray) and values.dtype.itemsize > 4


def _narrow_weights(values: np.ndarray, keeps_tiny: bool, keeps_empty_rows: bool) -> Weights:
    row_max = np.fmax.reduce(values, axis=-1, keepdims=True)
    if np.isinf(row_max).any():
        row_max = values.max(axis=-1, keepdims=True, where=np.isfinite(values), initial=0)
    # A power of two changes no ratio, so float32 and float64 input give the same draws.
    shift = np.minimum(1 - np.frexp(row_max)[1], np.finfo(values.dtype).maxexp - 1)
    narrow = np.empty(values.shape, np.float32)
    np.multiply(values, np.ldexp(values.dtype.type(1), shift), out=narrow, casting="same_kind")
    if not values.min(initial=0) >= 0:
        narrow[values < 0] = -1  # a tiny negative weight must not pass for zero
    elif keeps_tiny and np.count_nonzero(narrow >= np.finfo(np.float32).tiny) < np.count_nonzero(
        values
    ):
        sound = np.isfinite(values).all() and (keeps_empty_rows or (row_max > 0).all())
        if sound:
            return _narrow_logits(np.log(values), keeps_tiny)
    return Weights(narrow)


def _narrow_logits(values: np.ndarray, keeps_tiny: bool) -> Weights:
    row_max = np.fmax.reduce(values, axis=-1, keepdims=True)
    values = values - np.where(np.isfinite(row_max), row_max, 0)
    if not keeps_tiny and np.isfinite(row_max).all():
        return Weights(values.astype(np.float32), None, True)
    return Weights(*split_logits(values, np), True)
