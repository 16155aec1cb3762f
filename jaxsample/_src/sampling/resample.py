"""Resampling for particle filters and low-variance batches."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.tree_descent import WeightTree, build_tree
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.prefix_sums import expand_runs, prefix_sum
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import BAD_INDEX, Report, report_worst
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.weights import read_integer_masses, read_weights
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.float_bits import power_of_two
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed, random_words, seed_of
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.numerics.variates import fraction_as_float, scale_fraction
from jaxsample._src.numerics.weights import Weights, is_valid_total
from jaxsample._src.sampling.categorical import draw_from_whole_rows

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
    masses = None if scheme == "multinomial" else read_integer_masses(weights, logits)
    return enforce("resample", _resample(key, rows, masses, n, scheme), check, rows.locate)


@compiled("n", "scheme")
def _resample(
    key: Array, weights: Weights, masses: Wide | None, n: int, scheme: str
) -> tuple[Array, Report]:
    if scheme == "multinomial":
        indices, fault = draw_from_whole_rows(key, weights, (n,), None)
        return jnp.moveaxis(indices, 0, -1), fault

    def resample_row(number: Array, tree: WeightTree, masses: Wide | None) -> Array:
        seed = derive_seed(seed_of(key), Purpose.ROW, number)
        masses = masses or _as_integers(tree)
        low = prefix_sum(masses.low)
        sums = Wide(prefix_sum(masses.high + (low < masses.low)), low)
        if scheme == "residual":
            indices = _residual(seed, masses, sums, n)
        else:
            indices = _in_strata(seed, sums, n, share_offset=scheme == "systematic")
        return jnp.where(is_valid_total(tree.total), indices, BAD_INDEX)

    tree = build_tree(weights)
    return map_rows(resample_row, weights.batch_shape, tree, masses), report_worst(tree.faults())


def _as_integers(tree: WeightTree) -> Wide:
    """The masses, scaled by a power of two to a total just below 2**62."""
    _, exponent = Weights(tree.total).split()
    return uint64.from_float(tree.weights.mass(tree.row_max) * power_of_two(61 - exponent))


def _times_n(parts: Wide, sums: Wide, n: int, round_up: bool = False) -> tuple[Array, Array, Array]:
    """`n * parts / total`, as a whole number and two fraction words, to within n * 2**-58."""
    total = Wide(sums.high[-1], sums.low[-1])
    shift = 64 - uint64.bit_length(total)
    # With its top bit set, the total has a reciprocal that fills 64 bits.
    share = uint64.multiply_high(
        uint64.shift_left(parts, shift), uint64.reciprocal(uint64.shift_left(total, shift))
    )
    if round_up:  # by float64's own error, so that a share of 3 does not become 2.99
        share = uint64.add(share, uint64.from_word((share.high >> 18) + 4))
    return scale_fraction(*share, 2 * n)


def _in_strata(seed: Seed, sums: Wide, n: int, share_offset: bool) -> Array:
    """One point in each of n strata. An item's run ends at the number of points below its sum."""
    stratum, *fraction = _times_n(sums, sums, n)
    point = random_words(seed, Purpose.STRATUM, 0 if share_offset else stratum)[:2]
    ends = stratum + uint64.less(Wide(*point), Wide(*fraction))
    is_last = (sums.high == sums.high[-1]) & (sums.low == sums.low[-1])
    return expand_runs(materialize(jnp.where(is_last, n, ends.astype(np.int32))), n)


def _residual(seed: Seed, masses: Wide, sums: Wide, n: int) -> Array:
    copies, *fraction = _times_n(masses, sums, n, round_up=True)
    ends = prefix_sum(copies.astype(np.int32))
    remainders = jnp.where((masses.high | masses.low) > 0, fraction_as_float(*fraction), 0)
    drawn, _ = draw_from_whole_rows(jnp.stack(seed), Weights(materialize(remainders)), (n,), None)
    return jnp.where(lax.iota(np.int32, n) < ends[-1], expand_runs(ends, n), drawn)
