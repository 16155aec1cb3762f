"""Collecting one value for each item from all ranks, for `Sampler.gather`."""

from collections.abc import Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from torch_compat._iteration.passes import Pass

Values = TypeVar("Values", bound=torch.Tensor | np.ndarray | list[Any])
"""A container with one value for each item. `gather` returns the kind that it is given."""


class _RankValues(NamedTuple):
    """What each process sends to the others."""

    rank: int
    sort_keys: np.ndarray
    values: Any


def gather_in_order(latest: Pass, values: Any, group: dist.ProcessGroup | None) -> Any:
    """Return all ranks' `values` for the pass `latest`, in the global order and without padding."""
    if latest.is_endless:
        raise TypeError("an endless sampler has no whole pass to gather")
    is_tensor = isinstance(values, torch.Tensor)
    own = _RankValues(
        latest.shard.rank, latest.sort_keys(), values.detach().cpu() if is_tensor else values
    )
    parts = [own]
    if latest.shard.replicas > 1:
        parts *= dist.get_world_size(group)  # These are placeholders, which the gather overwrites.
        dist.all_gather_object(parts, own, group)
    # The check follows the exchange, so that all ranks raise together and none is left waiting.
    _require_complete(parts, latest.shard.replicas)
    # `unique` sorts the keys, and keeps one copy where several processes serve the same rank.
    keys, rows = np.unique(np.concatenate([part.sort_keys for part in parts]), return_index=True)
    non_empty = [part.values for part in parts if len(part.values)]
    whole = take_rows(non_empty or [values], rows[keys >= 0])  # Negative keys mark padding.
    return whole.to(values.device) if is_tensor and isinstance(whole, torch.Tensor) else whole


def _require_complete(parts: list[_RankValues], replicas: int) -> None:
    """Raise unless every rank is present, with one value for each of its items."""
    if missing := set(range(replicas)) - {rank for rank, _, _ in parts}:
        raise ValueError(f"no process in the group serves rank {min(missing)} of {replicas}")
    for rank, sort_keys, values in parts:
        require_one_each(len(sort_keys), values, rank, replicas)


def require_one_each(items: int, values: Sized, rank: int, replicas: int) -> None:
    if len(values) != items:
        raise ValueError(
            f"rank {rank} of {replicas} has {items} items, but gave {len(values)} values. Pass one "
            "value an item, not one a batch, from a loader that reads the whole of this sampler. "
            "On several ranks, that is sampler.shard()"
        )


def take_rows(parts: Sequence[Any], rows: np.ndarray) -> Any:
    """Concatenate `parts` and return the given rows, as a tensor, array or list like the first."""
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(list(parts))[rows]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[rows]
    values = [value for part in parts for value in part]
    return [values[row] for row in rows.tolist()]
