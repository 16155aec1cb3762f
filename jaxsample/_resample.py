"""Resampling for particle filters and low-variance batches."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _categorical, _tree, _wide
from jaxsample._bits import Purpose, Seed
from jaxsample._checks import Check, enforce
from jaxsample._faults import BAD_INDEX, Report, worst
from jaxsample._inputs import read_count
from jaxsample._mesh import compiled
from jaxsample._reading import read_weights, read_whole_masses
from jaxsample._rows import map_rows
from jaxsample._schedule import prefix_sum, run_indices, settle
from jaxsample._weights import Weights, is_sound, power_of_two
from jaxsample._wide import Wide

_SCHEMES = "systematic", "stratified", "residual", "multinomial"


def resample(
    key: Array,
    n: int,
    *,
    weights: Any = None,
    logits: Any = None,
    scheme: str = "systematic",
    check: Check = True,
) -> Array:
    """Draw n indices from each row, of which item i is expected to get `n * p_i`.

    Time is O(n + items). The sums are 64-bit integers, so the schemes' guarantees hold for any n,
    for the weights as given if they are NumPy float64, and otherwise as rounded to float32.

    Args:
        key: A PRNG key, typed or raw.
        n: How many indices to draw.
        weights: `[*batch, items]`, non-negative and of any scale.
        logits: `[*batch, items]`; `-inf` masks an item.
        scheme: "systematic" keeps each count within 1 of `n * p_i`. "stratified" draws once from
            each of n equal slices of the mass. Both give sorted indices. "residual" gives
            `floor(n * p_i)` copies first, and draws the rest. "multinomial" draws all of them.
        check: Raise on bad values. Without it, a bad row gives `iinfo(int32).max`.

    Returns:
        int32 indices of shape `[*batch, n]`.

    Examples:
        >>> js.resample(jax.random.key(0), 4, weights=[1, 0, 3])
        Array([0, 2, 2, 2], dtype=int32)
    """
    if scheme not in _SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(_SCHEMES)}, got {scheme!r}")
    n, rows = read_count(n, "n"), read_weights(weights, logits)
    masses = None if scheme == "multinomial" else read_whole_masses(weights, logits)
    return enforce("resample", _resample(key, rows, masses, n, scheme), check, rows.locate)


@compiled("n", "scheme")
def _resample(
    key: Array, weights: Weights, masses: Wide | None, n: int, scheme: str
) -> tuple[Array, Report]:
    if scheme == "multinomial":
        indices, fault = _categorical.draw(key, weights, (n,), None)
        return jnp.moveaxis(indices, 0, -1), fault

    def resample_row(number: Array, tree: _tree.Tree, masses: Wide | None) -> Array:
        seed = _bits.derive(_bits.seed_of(key), Purpose.ROW, number)
        masses = masses or _as_integers(tree)
        low = prefix_sum(masses.low)
        sums = Wide(prefix_sum(masses.high + (low < masses.low)), low)
        if scheme == "residual":
            indices = _residual(seed, masses, sums, n)
        else:
            indices = _in_strata(seed, sums, n, share_offset=scheme == "systematic")
        return jnp.where(is_sound(tree.total), indices, BAD_INDEX)

    tree = _tree.build(weights)
    return map_rows(resample_row, weights.batch_shape, tree, masses), worst(tree.faults())


def _as_integers(tree: _tree.Tree) -> Wide:
    """The masses, scaled by a power of two to a total just below 2**62."""
    _, exponent = Weights(tree.total).split()
    return _wide.from_float(tree.weights.mass(tree.peak) * power_of_two(61 - exponent))


def _times_n(parts: Wide, sums: Wide, n: int, round_up: bool = False) -> tuple[Array, Array, Array]:
    """`n * parts / total`, as a whole number and two fraction words, to within n * 2**-58."""
    total = Wide(sums.high[-1], sums.low[-1])
    shift = 64 - _wide.bit_length(total)
    # With its top bit set, the total has a reciprocal that fills 64 bits.
    share = _wide.upper_product(
        _wide.shift_left(parts, shift), _wide.reciprocal(_wide.shift_left(total, shift))
    )
    if round_up:  # by float64's own error, so that a share of 3 does not become 2.99
        share = _wide.add(share, _wide.widen((share.high >> 18) + 4))
    return _bits.scale(*share, 2 * n)


def _in_strata(seed: Seed, sums: Wide, n: int, share_offset: bool) -> Array:
    """One point in each of n strata. An item's run ends at the number of points below its sum."""
    stratum, *fraction = _times_n(sums, sums, n)
    point = _bits.words(seed, Purpose.STRATUM, 0 if share_offset else stratum)[:2]
    ends = stratum + _wide.less(Wide(*point), Wide(*fraction))
    is_last = (sums.high == sums.high[-1]) & (sums.low == sums.low[-1])
    return run_indices(settle(jnp.where(is_last, n, ends.astype(np.int32))), n)


def _residual(seed: Seed, masses: Wide, sums: Wide, n: int) -> Array:
    copies, *fraction = _times_n(masses, sums, n, round_up=True)
    ends = prefix_sum(copies.astype(np.int32))
    remainders = jnp.where((masses.high | masses.low) > 0, _bits.unit(*fraction), 0)
    drawn, _ = _categorical.draw(jnp.stack(seed), Weights(settle(remainders)), (n,), None)
    return jnp.where(lax.iota(np.int32, n) < ends[-1], run_indices(ends, n), drawn)
