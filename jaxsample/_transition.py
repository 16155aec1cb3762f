"""One Markov step straight from a matrix, and the reading of states and actions."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _tree, _urn
from jaxsample._bits import Seed
from jaxsample._checks import Check, enforce, unless_given
from jaxsample._export import planned_size
from jaxsample._faults import BAD_INDEX, Fault, FromRows, Report, flag, worst
from jaxsample._inputs import (
    AnyArray,
    in_range,
    locate_index,
    only_where,
    pick,
    read_indices,
    read_where,
)
from jaxsample._mesh import compiled
from jaxsample._reading import read_weights
from jaxsample._rows import lane_aware, map_rows
from jaxsample._weights import Weights


def transition(
    key: Array,
    matrix: Any,
    states: Any,
    actions: Any = None,
    *,
    where: Any = None,
    check: Check = True,
) -> Array:
    """Draw each state's successor from its row of `matrix`.

    Time and memory are O(matrix + states), also under `vmap`; a few states read only their own
    rows. Only rows that are drawn from are checked. To step through one matrix many times, build
    a `MarkovChain`.

    Args:
        key: A PRNG key, typed or raw.
        matrix: `[N, M]` weights, or `[N, A, M]` with `actions`. Rows need no normalising.
        states: Integers below N, of any shape.
        actions: Integers below A, which broadcast against `states`.
        where: Booleans that do so too. Where it is False, a chain keeps its state, and neither
            that nor its row is checked.
        check: Raise on bad values. Without it, they give `iinfo(int32).max`.

    Returns:
        int32 successors below M, in the shape of `states`.

    Examples:
        >>> js.transition(jax.random.key(0), [[0, 2], [3, 0]], [0, 1, 1])
        Array([1, 0, 0], dtype=int32)
    """
    weights = read_matrix(matrix)
    origin = read_origin(weights.batch_shape, states, actions)
    mask = read_where(where, origin.shape)
    locate = functools.partial(locate_fault, weights, states, actions, mask)
    outcome = _transition(key, weights, origin, mask)
    return enforce("transition", outcome, check, locate, unless_given(where))


class Origin(NamedTuple):
    """What selects a row: states, and perhaps actions."""

    states: Any
    actions: Any

    @property
    def parts(self) -> tuple[Array, ...]:
        return (self.states,) if self.actions is None else (self.states, self.actions)

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(part.shape for part in self.parts))

    def faults(self, row_shape: tuple[int, ...], where: Array | None = None) -> list[Array]:
        kinds = Fault.STATE_RANGE, Fault.ACTION_RANGE
        pairs = zip(self.parts, row_shape, kinds, strict=False)
        return [only_where(where, flag(~in_range(part, size), kind)) for part, size, kind in pairs]

    def row(self, row_shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The flat row number, and whether it is in range."""
        inside = in_range(self.states, row_shape[0])
        if self.actions is None:
            return self.states, inside
        row = self.states * row_shape[1] + self.actions
        return row, inside & in_range(self.actions, row_shape[1])


def read_matrix(matrix: Any = None, logits: Any = None, **options: Any) -> Weights:
    if hasattr(matrix, "todense"):
        raise TypeError("matrix is sparse: use MarkovChain.from_sparse")
    require_aligned(logits if matrix is None else matrix)
    weights = read_weights(matrix, logits, **options)
    require_matrix_shape(weights.values.shape)
    return weights


def require_aligned(matrix: Any) -> None:
    """States are positions, so a data frame must list them in one order on both axes."""
    if hasattr(matrix, "columns") and hasattr(matrix, "index"):
        rows, columns = list(matrix.index), list(matrix.columns)
        if rows != columns and set(rows) == set(columns):
            raise ValueError("the columns are not in the rows' order: pass matrix[matrix.index]")


def require_matrix_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(
            f"matrix must be [states, successors] or [states, actions, successors], got {shape}"
        )


def read_origin(row_shape: tuple[int, ...], states: Any, actions: Any) -> Origin:
    if (actions is None) != (len(row_shape) == 1):
        raise TypeError(
            "pass actions exactly when the matrix is [states, actions, successors]; "
            "use jax.vmap for a batch of matrices"
        )
    chosen: AnyArray | None = None if actions is None else read_indices(actions, "actions")
    return Origin(read_indices(states, "states"), chosen)


def locate_fault(weights: Weights, states: Any, actions: Any, where: Any, fault: Fault) -> str:
    if fault in (Fault.STATE_RANGE, Fault.ACTION_RANGE):
        return locate_origin(weights.batch_shape, states, actions, where, fault)
    origin = read_origin(weights.batch_shape, states, actions)
    moves, *parts = np.broadcast_arrays(True if where is None else where, *origin.parts)
    visited = np.zeros(weights.batch_shape, bool)
    visited[tuple(part[moves] for part in parts)] = True
    return weights.locate(fault, visited)


def locate_origin(
    row_shape: tuple[int, ...], states: Any, actions: Any, where: Any, fault: Fault
) -> str:
    if fault == Fault.STATE_RANGE:
        return locate_index(states, row_shape[0], where)
    return locate_index(actions, row_shape[1], where)


@compiled()
def _transition(
    key: Array, weights: Weights, origin: Origin, where: Array | None
) -> tuple[Array, Report]:
    matrix = lax.stop_gradient(weights.values).reshape(-1, weights.size)
    rows, inside = origin.row(weights.batch_shape)
    successors, faults = lane_aware(_draw_rows)(matrix, rows, _bits.seed_of(key))
    of_rows = FromRows(only_where(where, faults), rows, weights.batch_shape)
    report = worst(of_rows, *origin.faults(weights.batch_shape, where))
    return only_where(where, jnp.where(inside, successors, BAD_INDEX), origin.states), report


def _draw_rows(lanes: int, matrix: Array, rows: Array, seed: Seed) -> tuple[Array, Array]:
    """A draw and a fault code for each of `rows`, from whichever is smaller: them or the matrix."""
    zero = _bits.as_word(0)
    count = planned_size(rows.shape)
    if count * lanes < len(matrix):
        trees = _tree.build(Weights(pick(matrix, rows)))
        draws = map_rows(
            lambda number, tree: _tree.draw(tree, seed, (number, zero)), rows.shape, trees
        )
        return draws, trees.faults()
    tree = _tree.build(Weights(matrix))
    height = _urn.cheapest_height(tree.weights, count)
    draws = _urn.draw_from_tree(tree, seed, (_bits.counters(rows.shape), zero), (rows,), height)
    return draws, pick(tree.faults(), rows)
