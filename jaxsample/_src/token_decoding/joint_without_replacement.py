"""Drawing distinct joint values of independent variables, by stochastic beam search.

A joint value of d variables is a sequence of length d. So the search in `beam_step` can draw k of
them, by adding one variable in each step. The variables are independent, so every beam gets the
same logits.

Stochastic beam search is exact, so the result has the distribution of k draws without replacement
from all V**d joint values, where V is the number of values of one variable.

Those joint values are never listed. The search takes d steps, each of which reads k * V logits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend.compilation import compiled, default_promotion
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Report, report_worst
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.weights_and_logits import read_reals, read_weights
from jaxsample._src.numerics.philox import Purpose, derive_seed, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.sampling.subsets import Subset
from jaxsample._src.token_decoding.beam_step import (
    Backpointers,
    BeamState,
    advance_beams,
    backtrack,
    initial_beams,
)
from jaxsample._src.types import AnyArray, ArrayInput


def joint_without_replacement(
    key: Array,
    k: int,
    *,
    logits: ArrayInput | None = None,
    bernoulli_logits: ArrayInput | None = None,
    check: Check = True,
) -> Subset:
    """Draw k distinct joint values of d independent variables, in O(d k V) rather than O(V**d).

    Args:
        key: A PRNG key, typed or raw.
        k: How many joint values to draw. If fewer are possible, the other slots are masked.
        logits: `[*batch, d, V]`, for categorical variables.
        bernoulli_logits: `[*batch, d]`, the log-odds that binary variables are 1.
        check: Raise on bad logits.

    Returns:
        A `Subset` whose values are `[*batch, k, d]`.
    """
    if (logits is None) == (bernoulli_logits is None):
        raise TypeError("pass exactly one of logits= and bernoulli_logits=")
    log_odds = (
        None if bernoulli_logits is None else read_reals(bernoulli_logits, "bernoulli_logits")
    )
    rows = read_weights(
        logits=logits if log_odds is None else _log_odds_to_logits(log_odds), keeps_tiny=True
    )
    if not rows.batch_shape or not rows.batch_shape[-1]:
        raise ValueError(f"logits must be [*batch, variables, values], got {rows.values.shape}")
    # An error names a position in the array that the user passed.
    given = rows if log_odds is None else rows.with_values(log_odds)
    outcome = _joint_without_replacement(key, rows, read_count(k, "k", 1))
    return enforce("joint_without_replacement", outcome, check, given.locate)


def _log_odds_to_logits(log_odds: AnyArray) -> AnyArray:
    """Return the logits of 0 and 1, along a new last axis.

    The larger logit is always zero. So infinite log-odds give a logit of -inf, which is valid, and
    never one of +inf.
    """
    xp = np if isinstance(log_odds, np.ndarray) else jnp
    with default_promotion():
        log_odds = log_odds.astype(xp.promote_types(log_odds.dtype, np.float32))
        favours_one = log_odds > 0
        pair = xp.where(favours_one, -log_odds, 0), xp.where(favours_one, 0, log_odds)
        return xp.stack(pair, axis=-1)


@compiled("k")
def _joint_without_replacement(key: Array, weights: Weights, k: int) -> tuple[Subset, Report]:
    def search_row(row_number: Array, logits: Weights) -> Subset:
        row_key = jnp.stack(derive_seed(seed_of(key), Purpose.ROW, row_number))

        def add_variable(
            beams: BeamState, inputs: tuple[Array, Weights]
        ) -> tuple[BeamState, Backpointers]:
            index, row = inputs
            rows = jax.tree.map(lambda part: lax.broadcast(part, (k,)), row)
            end_token = None
            return advance_beams(row_key, index, beams, rows, end_token, "stochastic")

        start = initial_beams(row_key, k, "stochastic")
        start = tree_varying_like(start, row_key, logits)
        variables = lax.iota(np.int32, len(logits.values)), logits
        return backtrack(*lax.scan(add_variable, start, variables), "stochastic")[0]

    subset = map_rows(search_row, weights.batch_shape[:-1], weights)
    # The searches' own reports name a step. This one names the batch row and the variable.
    return subset, report_worst(build_tree(weights).faults())
