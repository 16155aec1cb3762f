"""A rank's part of the global order."""

from typing import NamedTuple

import torch.distributed as dist

from jaxsample._interop import read_count


class ShardSpec(NamedTuple):
    """Positions rank, rank + replicas, and so on. `drop` or `pad` makes all ranks equally long."""

    replicas: int = 1
    rank: int = 0
    pad: bool = False
    drop: bool = False

    @classmethod
    def read(cls, replicas: int | None, rank: int | None, pad: bool, drop: bool) -> "ShardSpec":
        """From a user's arguments, with those left out taken from the default process group."""
        if None in (replicas, rank) and not (dist.is_available() and dist.is_initialized()):
            raise ValueError("pass num_replicas and rank, or call init_process_group first")
        replicas = dist.get_world_size() if replicas is None else replicas
        replicas = read_count(replicas, "num_replicas", 1)
        rank = read_count(dist.get_rank() if rank is None else rank, "rank", 0, replicas - 1)
        return cls(replicas, rank, bool(pad), bool(drop))

    def count(self, remaining: int) -> int:
        """This rank's items among the last `remaining` positions."""
        rounds, rest = divmod(max(remaining, 0), self.replicas)
        return rounds + (not self.drop and rest > (0 if self.pad else self.rank))

    def total(self, length: int) -> int:
        """What all ranks together take from an epoch of `length` positions."""
        return self.count(length) * self.replicas if self.pad or self.drop else length
