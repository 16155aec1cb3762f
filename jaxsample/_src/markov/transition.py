"""`transition`, which takes one Markov step straight from a matrix that has not been prepared."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import cheapest_pool_height, pool_and_descent
from jaxsample._src.algorithms.tree_descent import build_tree, draw_by_descent
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, gather_clipped, only_where
from jaxsample._src.backend.jax_export import planned_size
from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.backend.vmap_rules import lane_aware, map_rows
from jaxsample._src.checks.enforce import Check, enforce, suggest_where_unless_given
from jaxsample._src.checks.faults import BAD_INDEX, Report, RowFaults, report_worst
from jaxsample._src.inputs.arrays import read_where
from jaxsample._src.markov.matrix_inputs import (
    StateAction,
    locate_step_fault,
    read_matrix,
    read_state_action,
)
from jaxsample._src.numerics.philox import Seed, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.types import ArrayInput


def transition(
    key: Array,
    matrix: ArrayInput,
    states: ArrayInput,
    actions: ArrayInput | None = None,
    *,
    where: ArrayInput | None = None,
    check: Check = True,
) -> Array:
    """Draw each state's successor from its row of `matrix`.

    Time and memory are O(matrix + states), also under `vmap`. With fewer states than rows, only
    the states' own rows are read. Only rows that are drawn from are checked. To step through one
    matrix many times, build a `MarkovChain`.

    Args:
        key: A PRNG key, typed or raw.
        matrix: `[N, M]` weights, or `[N, A, M]` with `actions`. Rows need no normalising.
        states: Integers below N, of any shape.
        actions: Integers below A, which broadcast against `states`.
        where: Booleans that broadcast to the shape of the result. Where it is False, a chain keeps
            its state, and neither that state nor its row is checked.
        check: Raise on bad values. Without it, they give `iinfo(int32).max`.

    Returns:
        int32 successors below M, in the shape of `states`, broadcast against any `actions`.

    Examples:
        >>> js.transition(jax.random.key(0), [[0, 2], [3, 0]], [0, 1, 1])
        Array([1, 0, 0], dtype=int32)
    """
    weights = read_matrix(matrix)
    origin = read_state_action(weights.batch_shape, states, actions)
    mask = read_where(where, origin.shape)
    locate = functools.partial(locate_step_fault, weights, states, actions, mask)
    outcome = _transition(key, weights, origin, mask)
    return enforce("transition", outcome, check, locate, suggest_where_unless_given(where))


@compiled()
def _transition(
    key: Array, weights: Weights, origin: StateAction, where: Array | None
) -> tuple[Array, Report]:
    matrix = lax.stop_gradient(weights.values).reshape(-1, weights.size)
    rows, is_in_range = origin.row(weights.batch_shape)
    successors, faults = lane_aware(_draw_successors)(matrix, rows, seed_of(key))
    row_faults = RowFaults(only_where(where, faults), rows, weights.batch_shape)
    report = report_worst(row_faults, *origin.faults(weights.batch_shape, where))
    return only_where(where, jnp.where(is_in_range, successors, BAD_INDEX), origin.states), report


def _draw_successors(lanes: int, matrix: Array, rows: Array, seed: Seed) -> tuple[Array, Array]:
    """Return a successor and a fault code for each of `rows`, which index a 2-D `matrix`.

    `lanes` is the number of `vmap` lanes that share the matrix. If all lanes together make fewer
    draws than the matrix has rows, trees are built only for the rows that are drawn from. Otherwise
    they are built once for the whole matrix, so that `matrix[rows]` is never formed.
    """
    zero = as_word(0)  # a random counter has two parts, and the draw number needs only one
    count = planned_size(rows.shape)
    if count * lanes < len(matrix):
        trees = build_tree(Weights(gather_clipped(matrix, rows)))
        draws = map_rows(
            lambda draw_number, tree: draw_by_descent(tree, seed, (draw_number, zero)),
            rows.shape,
            trees,
        )
        return draws, trees.faults()
    tree = build_tree(Weights(matrix))
    height = cheapest_pool_height(tree.weights, count)
    draws = pool_and_descent(tree, height)(seed, (counters(rows.shape), zero), (rows,))
    return draws, gather_clipped(tree.faults(), rows)
