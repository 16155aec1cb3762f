"""The log-probabilities of a Markov chain's steps, in torch operations for autograd.

There is one `Formula` for each way to give a matrix. A row with no weight is empty, and a chain in
such a row stays in its state with probability 1, as `empty_rows="stay"` asks.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_compat._functional.log_probs import log_probs_from_weights

Formula = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""`(values, rows, states, successors) -> log_probs`, where `values` are those of the matrix.

The other three hold an index for each step, which must be in range. A row is numbered
`state * num_actions + action`, or just `state` if there are no actions.
"""


def from_weights(weights: Tensor, rows: Tensor, states: Tensor, successors: Tensor) -> Tensor:
    weights = weights.flatten(0, -2)
    is_empty = weights.detach().amax(-1) == 0
    log_probs = log_probs_from_weights(
        _fill_empty_rows(weights, is_empty), lambda x: x[rows, successors]
    )
    return _stay_in_empty_rows(log_probs, is_empty[rows], states == successors)


def from_logits(logits: Tensor, rows: Tensor, states: Tensor, successors: Tensor) -> Tensor:
    logits = logits.flatten(0, -2)
    is_empty = logits.detach().amax(-1) == -torch.inf
    log_probs = _fill_empty_rows(logits, is_empty).log_softmax(-1)[rows, successors]
    return _stay_in_empty_rows(log_probs, is_empty[rows], states == successors)


def from_entries(
    coords: Tensor,
    shape: tuple[int, ...],
    weights: Tensor,
    rows: Tensor,
    states: Tensor,
    successors: Tensor,
) -> Tensor:
    """The `Formula` for a sparse matrix, once `coords` and `shape` are bound.

    `coords` are the `[ndim, nnz]` indices of a coalesced COO tensor. They are sorted, so a binary
    search on the index into the flattened matrix finds each step's entry.
    """
    entry_rows = coords[0] if len(shape) == 2 else coords[0] * shape[1] + coords[1]
    weights64 = weights.double()
    totals = weights64.new_zeros(math.prod(shape[:-1])).index_add(0, entry_rows, weights64)[rows]
    flat_entries, flat_steps = entry_rows * shape[-1] + coords[-1], rows * shape[-1] + successors
    positions = torch.searchsorted(flat_entries, flat_steps)
    # A search may end just past the last entry, so an entry of zero weight is appended.
    found_weights, found_entries = (
        torch.cat([x, x.new_zeros(1)])[positions] for x in (weights64, flat_entries)
    )
    is_possible = (found_entries == flat_steps) & (found_weights > 0)
    probs = torch.where(is_possible, found_weights, 1) / torch.where(is_possible, totals, 1)
    log_probs = torch.where(is_possible, probs.log(), -torch.inf).to(weights.dtype)
    return _stay_in_empty_rows(log_probs, totals == 0, states == successors)


def _fill_empty_rows(rows: Tensor, is_empty: Tensor) -> Tensor:
    """Fill the empty rows with ones, since their gradients would otherwise be NaN."""
    return torch.where(is_empty[:, None], 1, rows) if is_empty.any() else rows


def _stay_in_empty_rows(log_probs: Tensor, is_empty: Tensor, stays: Tensor) -> Tensor:
    """Give a step from an empty row the log-probability 0 if it `stays`, and -inf otherwise."""
    return torch.where(is_empty, stays.to(log_probs.dtype).log(), log_probs)
