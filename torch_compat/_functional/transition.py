"""An exact `torch.multinomial(matrix[states], 1)`, which copies no rows when it runs in JAX.

As in `multinomial`, the draw is a torch custom op, so that it works under `torch.compile` and
`torch.vmap`. The op draws in JAX, unless JAX cannot run or the matrix is on the CPU and the host
is quicker.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jax import Array
from torch import Tensor

import jaxsample as js
from jaxsample._interop import (
    MESSAGES,
    AnyArray,
    ArrayInput,
    Fault,
    Weights,
    in_range,
    locate_step_fault,
    read_state_action,
    read_where,
    require_aligned,
    require_matrix_shape,
)
from torch_compat import _tuning
from torch_compat._bridge.dispatch import is_plain_call
from torch_compat._bridge.dlpack import as_tensor, call_jax, draw_key, to_host
from torch_compat._bridge.errors import as_sampling_errors
from torch_compat._bridge.runtime import can_compute
from torch_compat._functional.host_draws import draw_on_host
from torch_compat._functional.padded_calls import shape_of_chains, step_padded

if TYPE_CHECKING:
    from torch._functorch.autograd_function import VmapInfo


def transition(
    matrix: ArrayInput,
    states: ArrayInput,
    actions: ArrayInput | None = None,
    *,
    where: ArrayInput | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw each state's successor from its row of `matrix`, as `jaxsample.transition` does.

    It works under `torch.vmap` and `torch.compile`, and in a forked worker.

    Args:
        matrix: `[N, M]` weights, or `[N, A, M]` with `actions`. Rows need no normalising.
        states: Integers below N, of any shape.
        actions: Integers below A, which broadcast against `states`.
        where: Booleans, which also broadcast against `states`. Where it is False, a chain keeps its
            state, and neither that state nor its row is checked.
        generator: The source of randomness; by default, torch's generator for the matrix's device.

    Returns:
        int64 successors in the broadcast shape of `states` and `actions`, on the matrix's device.

    Raises:
        SamplingError: A row that is drawn from is bad, or an index is out of range.

    Examples:
        >>> tc.transition(torch.tensor([[0.0, 2.0], [3.0, 0.0]]), torch.tensor([0, 1, 1]))
        tensor([1, 0, 0])
    """
    matrix = as_dense_matrix(matrix).detach()
    per_chain = [
        x if x is None else as_tensor(x).to(matrix.device) for x in (states, actions, where)
    ]
    key = draw_key(generator, matrix.device)
    step: Callable[..., Tensor] = (
        _step if is_plain_call(matrix, key, *per_chain) else _transition_op
    )
    return step(matrix, key, *per_chain)


def as_dense_matrix(matrix: ArrayInput) -> Tensor:
    """The matrix as a tensor. A sparse matrix, or a data frame with misordered columns, raises."""
    require_aligned(matrix)
    if not hasattr(matrix, "todense") and (tensor := as_tensor(matrix)).layout == torch.strided:
        return tensor
    raise TypeError("matrix is sparse: use MarkovChain.from_sparse")


def _step(
    matrix: Tensor, key: Tensor, states: Tensor, actions: Tensor | None, where: Tensor | None
) -> Tensor:
    with as_sampling_errors():
        require_matrix_shape(tuple(matrix.shape))
        num_chains = math.prod(shape_of_chains(states, actions))
        is_small = num_chains * matrix.shape[-1] <= _tuning.MAX_GATHERED_WEIGHTS
        # For JAX, all of a 64-bit matrix would be narrowed, however few of its rows are needed.
        wastes_narrowing = matrix.itemsize == 8 and num_chains < math.prod(matrix.shape[:-1])
        if (matrix.is_cpu and (is_small or wastes_narrowing)) or not can_compute():
            return _transition_on_host(matrix, key, states, actions, where)

        def draw_successors(
            key: Array,
            states: AnyArray,
            actions: AnyArray | None,
            where: AnyArray | None,
            matrix: AnyArray,
        ) -> Array:
            return js.transition(key, matrix, states, actions, where=where)

        def step(*per_chain: Tensor | None) -> Tensor:
            # The matrix goes last, because `call_jax` uses the device of its last tensor.
            return call_jax(draw_successors, key, *per_chain, matrix)

        successors = step_padded(step, states, actions, where)
        # A state that is kept may not fit JAX's int32, so it is copied from the input.
        return successors if where is None else successors.where(where, states.long())


_transition_op = torch.library.custom_op("jaxsample::transition", _step, mutates_args=())


def _transition_on_host(
    matrix: Tensor, key: Tensor, states: Tensor, actions: Tensor | None, where: Tensor | None
) -> Tensor:
    """Gather the rows of the chains that move, and draw from them without JAX."""
    if actions is None and where is None and matrix.ndim == 2 and states.dtype == torch.int64:
        # The commonest call needs no other preparation. Bad values go on below, to be described.
        with contextlib.suppress(IndexError, RuntimeError, ValueError):
            rows = matrix.index_select(0, states.reshape(-1))
            return draw_on_host(rows, key, count=1).view(states.shape)
    weights, host_indices = Weights(to_host(matrix)), (to_host(states), to_host(actions))
    state_action = read_state_action(weights.batch_shape, *host_indices)
    mask = read_where(to_host(where), state_action.shape)
    locate = functools.partial(locate_step_fault, weights, *host_indices, mask)
    is_moving, *indices = np.broadcast_arrays(True if mask is None else mask, *state_action.parts)
    row_indices = tuple(index[is_moving] for index in indices)  # the states, and any actions
    range_faults = Fault.STATE_RANGE, Fault.ACTION_RANGE
    for index, size, fault in zip(row_indices, weights.batch_shape, range_faults, strict=False):
        if not in_range(index, size).all():
            raise ValueError(MESSAGES[fault] + locate(fault))
    successors = np.array(np.broadcast_to(host_indices[0], is_moving.shape), np.int64)
    drawn = draw_on_host(
        matrix[tuple(map(torch.from_numpy, row_indices))], key, count=1, locate=locate
    )
    successors[is_moving] = drawn.cpu().numpy()[:, 0]
    return torch.from_numpy(successors).to(matrix.device)


@_transition_op.register_fake
def _(
    matrix: Tensor, key: Tensor, states: Tensor, actions: Tensor | None, where: Tensor | None
) -> Tensor:
    return matrix.new_empty(shape_of_chains(states, actions), dtype=torch.int64)


@_transition_op.register_vmap
def _(info: "VmapInfo", in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    """The `torch.vmap` rule. It returns the successors, and which axis is the mapped one."""

    def step_one_lane(lane: int) -> Tensor:
        lane_arguments = (
            x if axis is None else x.select(axis, lane)
            for x, axis in zip(arguments, in_dims, strict=True)
        )
        return _transition_op(*lane_arguments)

    def with_lanes_last(x: Tensor | None, axis: int | None) -> Tensor | None:
        """Make the lanes a last axis, which broadcasts as the chains' other axes do."""
        if x is None:
            return None
        return x[..., None] if axis is None else x.movedim(axis, -1)

    matrix_axis, key_axis = in_dims[:2]
    has_actions = arguments[3] is not None
    # The lanes run one at a time if they share a key (randomness="same"), or if each has its own
    # matrix and the action axis, which would select that matrix below, is already in use.
    if key_axis is None or (matrix_axis is not None and has_actions):
        return torch.stack([step_one_lane(lane) for lane in range(info.batch_size)]), 0
    # One lane's key serves them all, because the chains of one call are independent.
    matrix, key = arguments[0], arguments[1].select(key_axis, 0)
    states, actions, where = map(with_lanes_last, arguments[2:], in_dims[2:])
    if matrix_axis is not None:  # each lane selects its own matrix by using its number as an action
        matrix = matrix.movedim(matrix_axis, 1)
        actions = torch.arange(info.batch_size, device=matrix.device)
    assert states is not None
    states = states.expand(*states.shape[:-1], info.batch_size)
    successors = _transition_op(matrix, key, states, actions, where)
    return successors, successors.ndim - 1
