"""The log-probabilities of a chain's steps, for autograd. An empty row keeps its state."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_compat._functional.log_probs import log_shares

Formula = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From a matrix's values, and each step's flat row, state and successor, all of them in range."""


def from_weights(weights: Tensor, rows: Tensor, states: Tensor, successors: Tensor) -> Tensor:
    weights = weights.flatten(0, -2)
    is_empty = weights.detach().amax(-1) == 0
    found = log_shares(_filled(weights, is_empty), lambda x: x[rows, successors])
    return _or_staying(found, is_empty[rows], states == successors)


def from_logits(logits: Tensor, rows: Tensor, states: Tensor, successors: Tensor) -> Tensor:
    logits = logits.flatten(0, -2)
    is_empty = logits.detach().amax(-1) == -torch.inf
    found = _filled(logits, is_empty).log_softmax(-1)[rows, successors]
    return _or_staying(found, is_empty[rows], states == successors)


def from_entries(
    places: Tensor,
    shape: tuple[int, ...],
    weights: Tensor,
    rows: Tensor,
    states: Tensor,
    successors: Tensor,
) -> Tensor:
    """`places` are those of a coalesced tensor, and so are sorted."""
    owners = places[0] if len(shape) == 2 else places[0] * shape[1] + places[1]
    wide = weights.double()
    totals = wide.new_zeros(math.prod(shape[:-1])).index_add(0, owners, wide)[rows]
    listed, wanted = owners * shape[-1] + places[-1], rows * shape[-1] + successors
    nearest = torch.searchsorted(listed, wanted)
    # A search may end one place past the last entry.
    chosen, there = (torch.cat([x, x.new_zeros(1)])[nearest] for x in (wide, listed))
    is_possible = (there == wanted) & (chosen > 0)
    shares = torch.where(is_possible, chosen, 1) / torch.where(is_possible, totals, 1)
    found = torch.where(is_possible, shares.log(), -torch.inf).to(weights.dtype)
    return _or_staying(found, totals == 0, states == successors)


def _filled(rows: Tensor, is_empty: Tensor) -> Tensor:
    """With ones in the empty rows, whose gradients would be NaN."""
    return torch.where(is_empty[:, None], 1, rows) if is_empty.any() else rows


def _or_staying(log_probs: Tensor, is_empty: Tensor, stays: Tensor) -> Tensor:
    return torch.where(is_empty, stays.to(log_probs.dtype).log(), log_probs)
