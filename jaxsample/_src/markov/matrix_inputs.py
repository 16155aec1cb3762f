"""Reading a transition matrix, and the states and actions that select its rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.backend.indexing import in_range, only_where
from jaxsample._src.checks.faults import Fault, fault_where
from jaxsample._src.inputs.arrays import locate_index, read_indices
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.types import AnyArray, ArrayInput


def require_square(purpose: str, shape: tuple[int, ...]) -> None:
    """Raise unless every successor is also a state. `purpose` names what needs this."""
    if shape[0] != shape[-1]:
        raise ValueError(f"{purpose} needs as many successors as states, got {shape}")


def read_empty_rows(empty_rows: str, shape: tuple[int, ...]) -> bool:
    """Return whether a row with no weight keeps its state, rather than being an error."""
    if empty_rows not in ("raise", "stay"):
        raise ValueError(f'empty_rows must be "raise" or "stay", got {empty_rows!r}')
    if empty_rows == "stay":
        require_square('empty_rows="stay"', shape)
    return empty_rows == "stay"


class StateAction(NamedTuple):
    """The states, and the actions if the matrix has them, that select rows of a matrix.

    The fields are int32 arrays of JAX or NumPy that broadcast together, and `actions` may be None.
    In the methods, `row_shape` is the matrix's shape without its last axis.
    """

    states: Any
    actions: Any

    @property
    def parts(self) -> tuple[AnyArray, ...]:
        """The states and any actions, as an index into the leading axes of the matrix."""
        return (self.states,) if self.actions is None else (self.states, self.actions)

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(part.shape for part in self.parts))

    def faults(self, row_shape: tuple[int, ...], where: Array | None = None) -> list[Array]:
        """Return an array of out-of-range fault codes for the states, and one for any actions."""
        kinds = Fault.STATE_RANGE, Fault.ACTION_RANGE
        pairs = zip(self.parts, row_shape, kinds, strict=False)
        return [
            only_where(where, fault_where(~in_range(part, size), kind))
            for part, size, kind in pairs
        ]

    def row(self, row_shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Return each row's number in the flattened matrix, and whether its index is in range."""
        is_in_range = in_range(self.states, row_shape[0])
        if self.actions is None:
            return self.states, is_in_range
        row = self.states * row_shape[1] + self.actions
        return row, is_in_range & in_range(self.actions, row_shape[1])


def read_matrix(
    matrix: ArrayInput | None = None, logits: ArrayInput | None = None, **options: Any
) -> Weights:
    """Read a dense matrix of weights or of logits. `options` go to `read_weights`."""
    if hasattr(matrix, "todense"):
        raise TypeError("matrix is sparse: use MarkovChain.from_sparse")
    require_aligned(logits if matrix is None else matrix)
    weights = read_weights(matrix, logits, **options)
    require_matrix_shape(weights.values.shape)
    return weights


def require_aligned(matrix: object) -> None:
    """Raise if a data frame has the same labels on both axes, but in different orders.

    A state is a position and not a label, so such a frame would be misread.
    """
    if hasattr(matrix, "columns") and hasattr(matrix, "index"):
        rows, columns = list(matrix.index), list(matrix.columns)
        if rows != columns and set(rows) == set(columns):
            raise ValueError("the columns are not in the rows' order: pass matrix[matrix.index]")


def require_matrix_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(
            f"matrix must be [states, successors] or [states, actions, successors], got {shape}"
        )


def read_state_action(
    row_shape: tuple[int, ...], states: Any, actions: ArrayInput | None
) -> StateAction:
    if (actions is None) != (len(row_shape) == 1):
        raise TypeError(
            "pass actions exactly when the matrix is [states, actions, successors]; "
            "use jax.vmap for a batch of matrices"
        )
    actions = None if actions is None else read_indices(actions, "actions")
    return StateAction(read_indices(states, "states"), actions)


def locate_step_fault(
    weights: Weights,
    states: ArrayInput,
    actions: ArrayInput | None,
    where: AnyArray | None,
    fault: Fault,
) -> str:
    """Return the part of an error message that says where a step's `fault` lies.

    A bad weight is looked for only in the rows that the step drew from.
    """
    if fault in (Fault.STATE_RANGE, Fault.ACTION_RANGE):
        return locate_state_action(weights.batch_shape, states, actions, where, fault)
    origin = read_state_action(weights.batch_shape, states, actions)
    is_moving, *parts = np.broadcast_arrays(True if where is None else where, *origin.parts)
    visited = np.zeros(weights.batch_shape, bool)
    visited[tuple(part[is_moving] for part in parts)] = True
    return weights.locate(fault, visited)


def locate_state_action(
    row_shape: tuple[int, ...],
    states: ArrayInput,
    actions: ArrayInput | None,
    where: AnyArray | None,
    fault: Fault,
) -> str:
    """Return the part of an error message that names the first state or action out of range."""
    if fault == Fault.STATE_RANGE or actions is None:
        return locate_index(states, row_shape[0], where)
    return locate_index(actions, row_shape[1], where)
