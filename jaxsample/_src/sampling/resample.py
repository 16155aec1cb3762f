"""Systematic, stratified, residual and multinomial resampling, as particle filters use them.

Lay the items along the interval [0, n), each with a length of `n * p_i`. Stratified resampling puts
one uniform point in each stratum [j, j + 1), and takes the item under each point. Systematic
resampling does the same with one offset for all strata. Residual resampling takes `floor(n * p_i)`
copies of each item, and draws the rest in proportion to the fractions that are left. Multinomial
resampling is n independent draws.

Prefix sums in float32 would lose light items. So each row's masses (its weights, rescaled) become
64-bit integers with a total of about 2**61 to 2**62, and their prefix sums are exact. Positions in
[0, n) are computed in fixed point, to within n * 2**-58.

The cost is O(n + items) for each row. No point is searched for: each item computes where its run of
copies ends in the result, and one more prefix sum expands the runs into indices.
"""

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
from jaxsample._src.inputs.weights_and_logits import read_integer_masses, read_weights
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.float_bits import power_of_two
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed, random_words, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights, is_valid_total
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.numerics.variates import fraction_as_float, scale_fraction
from jaxsample._src.sampling.categorical import EVERY_ROW, draw_from_whole_rows
from jaxsample._src.types import ArrayInput

_SCHEMES = "systematic", "stratified", "residual", "multinomial"


def resample(
    key: Array,
    n: int,
    *,
    weights: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    scheme: str = "systematic",
    check: Check = True,
) -> Array:
    """Draw n indices from each row, so that item i appears `n * p_i` times on average.

    Time is O(n + items). The sums are 64-bit integers, so the schemes' guarantees hold for any n.
    They hold for the weights as given if those are NumPy float64, and otherwise for the weights as
    rounded to float32.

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
    """Resample each row. `masses` is given only if 64-bit input became integers on the host."""
    if scheme == "multinomial":
        indices, report = draw_from_whole_rows(key, weights, (n,), EVERY_ROW)
        return jnp.moveaxis(indices, 0, -1), report

    def resample_row(row_number: Array, tree: WeightTree, masses: Wide | None) -> Array:
        seed = derive_seed(seed_of(key), Purpose.ROW, row_number)
        masses = _integer_masses(tree) if masses is None else masses
        # These are 64-bit prefix sums. Where the sum of the low words wraps around, it is less than
        # the word just added, and that comparison gives the carry into the high word.
        low = prefix_sum(masses.low)
        sums = Wide(prefix_sum(masses.high + (low < masses.low)), low)
        if scheme == "residual":
            indices = _resample_residual(seed, masses, sums, n)
        else:
            indices = _resample_stratified(seed, sums, n, is_systematic=scheme == "systematic")
        return jnp.where(is_valid_total(tree.total), indices, BAD_INDEX)

    tree = build_tree(weights)
    return map_rows(resample_row, weights.batch_shape, tree, masses), report_worst(tree.faults())


def _integer_masses(tree: WeightTree) -> Wide:
    """Return one row's masses as integers, scaled by a power of two to total 2**61 to 2**62."""
    _, exponent = Weights(tree.total).mantissa_and_exponent()
    return uint64.from_float(tree.weights.mass(tree.row_max) * power_of_two(61 - exponent))


def _expected_counts(
    masses: Wide, sums: Wide, n: int, round_up: bool = False
) -> tuple[Array, Array, Array]:
    """Return `n * masses / total` to within n * 2**-58, where `total` is the last of `sums`.

    The result is the whole part, and then the high and the low 32 bits of the fraction. With
    `round_up`, it is raised slightly, so that rounding cannot turn a count of 3 into 2.99.
    """
    total = Wide(sums.high[-1], sums.low[-1])
    shift = 64 - uint64.bit_length(total)
    # Both sides are shifted until the total's top bit is set, so that its reciprocal fills 64 bits.
    # The product is `masses / total` in units of 2**-63.
    ratio = uint64.multiply_high(
        uint64.shift_left(masses, shift), uint64.reciprocal(uint64.shift_left(total, shift))
    )
    if round_up:
        # `high >> 18` is 2**-50 of the ratio, which covers the rounding error of float64 weights.
        # The 4 units allow for the arithmetic above, which rounds down.
        ratio = uint64.add(ratio, uint64.from_word((ratio.high >> 18) + 4))
    return scale_fraction(*ratio, 2 * n)  # doubled, as this reads the ratio in units of 2**-64


def _resample_stratified(seed: Seed, sums: Wide, n: int, is_systematic: bool) -> Array:
    """Return the items under n points, one in each stratum, given the prefix sums of the masses."""
    # An item's run of copies ends at the number of points below its prefix sum. Those are one for
    # each earlier stratum, and perhaps the point of the stratum in which the sum lies.
    stratum, *fraction = _expected_counts(sums, sums, n)
    offset = random_words(seed, Purpose.STRATUM, 0 if is_systematic else stratum)[:2]
    ends = stratum + uint64.less(Wide(*offset), Wide(*fraction))
    # The last item with any mass must end at n exactly, although its position was rounded down.
    reaches_total = (sums.high == sums.high[-1]) & (sums.low == sums.low[-1])
    return expand_runs(materialize(jnp.where(reaches_total, n, ends.astype(np.int32))), n)


def _resample_residual(seed: Seed, masses: Wide, sums: Wide, n: int) -> Array:
    """Return `floor(n * p_i)` copies of each item, followed by draws from the remainders."""
    copies, *fraction = _expected_counts(masses, sums, n, round_up=True)
    ends = prefix_sum(copies.astype(np.int32))
    # Rounding up gives even a zero mass a tiny remainder, which must not be drawn.
    remainders = jnp.where((masses.high | masses.low) > 0, fraction_as_float(*fraction), 0)
    # The number of draws needed is traced, so n are made, and the copies replace the first ones.
    key = jnp.stack(seed)
    drawn, _ = draw_from_whole_rows(key, Weights(materialize(remainders)), (n,), EVERY_ROW)
    return jnp.where(lax.iota(np.int32, n) < ends[-1], expand_runs(ends, n), drawn)
