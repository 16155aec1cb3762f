"""Collecting a value for each item from all ranks."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torch_compat._reading.passes import Pass


def gather_in_order(latest: Pass, values: Any, group: dist.ProcessGroup | None) -> Any:
    if latest.is_endless:
        raise TypeError("an endless sampler has no whole pass to gather")
    is_tensor = isinstance(values, torch.Tensor)
    own = latest.shard.rank, latest.places(), values.detach().cpu() if is_tensor else values
    parts: list[Any] = [own]
    if latest.shard.replicas > 1:
        parts *= dist.get_world_size(group)
        dist.all_gather_object(parts, own, group)
    # Checked after the exchange, so that all ranks raise together and none is left waiting.
    _require_complete(parts, latest.shard.replicas)
    places, first = np.unique(np.concatenate([part[1] for part in parts]), return_index=True)
    whole = take_rows([part[2] for part in parts if len(part[2])] or [values], first[places >= 0])
    return whole.to(values.device) if is_tensor and isinstance(whole, torch.Tensor) else whole


def _require_complete(parts: list[Any], replicas: int) -> None:
    if missing := set(range(replicas)) - {rank for rank, _, _ in parts}:
        raise ValueError(f"no process in the group serves rank {min(missing)} of {replicas}")
    for rank, places, values in parts:
        require_one_each(len(places), values, rank, replicas)


def require_one_each(items: int, values: Sized, rank: int, replicas: int) -> None:
    if len(values) != items:
        raise ValueError(
            f"rank {rank} of {replicas} has {items} items, but gave {len(values)} values. Pass one "
            "value an item, not one a batch, from a loader that reads the whole of this sampler. "
            "On several ranks, that is sampler.shard()"
        )


def take_rows(parts: Sequence[Any], rows: np.ndarray) -> Any:
    """Rows of the parts laid end to end, in the same kind of container."""
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(list(parts))[rows]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[rows]
    values = [value for part in parts for value in part]
    return [values[row] for row in rows.tolist()]
