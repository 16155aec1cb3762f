"""`torch.multinomial(matrix[states], 1)`, exactly and without the copy of the rows."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jaxsample as js
from jaxsample._interop import (
    MESSAGES,
    Fault,
    Weights,
    in_range,
    locate_step_fault,
    read_state_action,
    read_where,
    require_aligned,
    require_matrix_shape,
)
from torch_compat._bridge.dlpack import as_tensor, call_jax, draw_key, to_host
from torch_compat._bridge.errors import as_sampling_errors
from torch_compat._bridge.runtime import can_compute
from torch_compat._functional.host_draws import draw_on_host
from torch_compat._tuning import MAX_HOST_DRAW_SIZE


def transition(
    matrix: Any,
    states: Any,
    actions: Any = None,
    *,
    where: Any = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw each state's successor from its row of `matrix`, as `jaxsample.transition` does.

    It works under `torch.vmap` and `torch.compile`, and in a forked worker.

    Args:
        matrix: `[N, M]` weights, or `[N, A, M]` with `actions`. Rows need no normalising.
        states: Integers below N, of any shape.
        actions: Integers below A, which broadcast against `states`.
        where: Booleans that do so too. Where it is False, a chain keeps its state, and neither
            that nor its row is checked.
        generator: The source of randomness; by default, torch's global generator.

    Returns:
        int64 successors in the shape of `states`, on the matrix's device.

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
    return _step(matrix, draw_key(generator), *per_chain)


def as_dense_matrix(matrix: Any) -> Tensor:
    require_aligned(matrix)
    if not hasattr(matrix, "todense") and (tensor := as_tensor(matrix)).layout == torch.strided:
        return tensor
    raise TypeError("matrix is sparse: use MarkovChain.from_sparse")


@torch.library.custom_op("jaxsample::transition", mutates_args=())
def _step(
    matrix: Tensor, key: Tensor, states: Tensor, actions: Tensor | None, where: Tensor | None
) -> Tensor:
    with as_sampling_errors():
        require_matrix_shape(tuple(matrix.shape))
        chains = math.prod(_shape_of_chains(states, actions))
        is_small = chains * matrix.shape[-1] <= MAX_HOST_DRAW_SIZE
        # A 64-bit matrix would be narrowed whole, however few of its rows are needed.
        needs_few_rows = matrix.itemsize == 8 and chains < math.prod(matrix.shape[:-1])
        if (matrix.is_cpu and (is_small or needs_few_rows)) or not can_compute():
            return _step_on_host(matrix, key, states, actions, where)

        def draw(key: Any, states: Any, actions: Any, where: Any, matrix: Any) -> Any:
            return js.transition(key, matrix, states, actions, where=where)

        successors = call_jax(draw, key, states, actions, where, matrix)
        return successors if where is None else successors.where(where, states.long())


def _step_on_host(
    matrix: Tensor, key: Tensor, states: Tensor, actions: Tensor | None, where: Tensor | None
) -> Tensor:
    weights, given = Weights(to_host(matrix)), (to_host(states), to_host(actions))
    origin = read_state_action(weights.batch_shape, *given)
    mask = read_where(to_host(where), origin.shape)
    locate = functools.partial(locate_step_fault, weights, *given, mask)
    moves, *parts = np.broadcast_arrays(True if mask is None else mask, *origin.parts)
    rows = tuple(part[moves] for part in parts)
    kinds = Fault.STATE_RANGE, Fault.ACTION_RANGE
    for part, size, fault in zip(rows, weights.batch_shape, kinds, strict=False):
        if not in_range(part, size).all():
            raise ValueError(MESSAGES[fault] + locate(fault))
    successors = np.array(np.broadcast_to(given[0], moves.shape), np.int64)
    drawn = draw_on_host(matrix[tuple(map(torch.from_numpy, rows))], key, 1, locate=locate)
    successors[moves] = drawn.cpu().numpy()[:, 0]
    return torch.from_numpy(successors).to(matrix.device)


def _shape_of_chains(states: Tensor, actions: Tensor | None) -> torch.Size:
    return states.shape if actions is None else torch.broadcast_shapes(states.shape, actions.shape)


@_step.register_fake
def _(
    matrix: Tensor, key: Tensor, states: Tensor, actions: Tensor | None, where: Tensor | None
) -> Tensor:
    return matrix.new_empty(_shape_of_chains(states, actions), dtype=torch.int64)


@_step.register_vmap
def _(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
    def in_lane(lane: int) -> Tensor:
        own = (x if a is None else x.select(a, lane) for x, a in zip(arguments, axes, strict=True))
        return _step(*own)

    # Lanes go one by one with randomness="same", or if each has a matrix with actions.
    if axes[1] is None or (axes[0] is not None and arguments[3] is not None):
        return torch.stack([in_lane(lane) for lane in range(info.batch_size)]), 0
    # The lanes become a last axis, which broadcasts as the chains' other axes do.
    matrix, key = arguments[0], arguments[1].select(axes[1], 0)
    states, actions, where = (
        x if x is None else x[..., None] if axis is None else x.movedim(axis, -1)
        for x, axis in zip(arguments[2:], axes[2:], strict=True)
    )
    if axes[0] is not None:  # a lane's own matrix is chosen as an action would be
        matrix = matrix.movedim(axes[0], 1)
        actions = torch.arange(info.batch_size, device=matrix.device)
    assert states is not None
    states = states.expand(*states.shape[:-1], info.batch_size)
    successors = _step(matrix, key, states, actions, where)
    return successors, successors.ndim - 1
