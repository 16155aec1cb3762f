"""Distinct joint values of independent variables, by a stochastic beam search over them."""

from typing import Any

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
from jaxsample._src.decoding.beam_step import (
    Backpointers,
    BeamState,
    advance_beams,
    backtrack,
    initial_beams,
)
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.weights import read_reals, read_weights
from jaxsample._src.numerics.philox import Purpose, derive_seed, seed_of
from jaxsample._src.numerics.weights import Weights
from jaxsample._src.sampling.subsets import Subset
from jaxsample._src.types import AnyArray


def joint_without_replacement(
    key: Array, k: int, *, logits: Any = None, bernoulli_logits: Any = None, check: Check = True
) -> Subset:
    """Draw k distinct joint values of d independent variables, in O(d k V) rather than O(V**d).

    Args:
        key: A PRNG key, typed or raw.
        k: How many joint values to draw. Slots past the support are masked.
        logits: `[*batch, d, V]`, for categorical variables.
        bernoulli_logits: `[*batch, d]`, the log-odds that binary variables are 1.
        check: Raise on bad logits.

    Returns:
        A `Subset` whose values are `[*batch, k, d]`.
    """
    if (logits is None) == (bernoulli_logits is None):
        raise TypeError("pass exactly one of logits= and bernoulli_logits=")
    log_odds = None if logits is not None else read_reals(bernoulli_logits, "bernoulli_logits")
    rows = read_weights(logits=logits if log_odds is None else _as_pairs(log_odds), keeps_tiny=True)
    if not rows.batch_shape or not rows.batch_shape[-1]:
        raise ValueError(f"logits must be [*batch, variables, values], got {rows.values.shape}")
    given = rows if log_odds is None else rows.with_values(log_odds)
    outcome = _joint(key, rows, read_count(k, "k", 1))
    return enforce("joint_without_replacement", outcome, check, given.locate)


def _as_pairs(log_odds: AnyArray) -> AnyArray:
    """Logits for 0 and 1, of which the larger is zero, so that log-odds may be infinite."""
    xp = np if isinstance(log_odds, np.ndarray) else jnp
    with default_promotion():
        log_odds = log_odds.astype(xp.promote_types(log_odds.dtype, np.float32))
        favours_one = log_odds > 0
        pair = xp.where(favours_one, -log_odds, 0), xp.where(favours_one, 0, log_odds)
        return xp.stack(pair, axis=-1)


@compiled("k")
def _joint(key: Array, weights: Weights, k: int) -> tuple[Subset, Report]:
    def search(number: Array, logits: Weights) -> Subset:
        row_key = jnp.stack(derive_seed(seed_of(key), Purpose.ROW, number))

        def next_variable(frontier: BeamState, inputs: Any) -> tuple[BeamState, Backpointers]:
            index, row = inputs
            rows = jax.tree.map(lambda part: lax.broadcast(part, (k,)), row)
            return advance_beams(row_key, index, frontier, rows, None, "stochastic")

        start = initial_beams(row_key, k, "stochastic")
        start = tree_varying_like(start, row_key, logits)
        variables = lax.iota(np.int32, len(logits.values)), logits
        return backtrack(*lax.scan(next_variable, start, variables), "stochastic")[0]

    subset = map_rows(search, weights.batch_shape[:-1], weights)
    return subset, report_worst(build_tree(weights).faults())
