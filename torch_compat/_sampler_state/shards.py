"""How the positions of an epoch are split between the ranks of a distributed job."""

from typing import NamedTuple

import torch.distributed as dist

from jaxsample._interop import read_count


class ShardSpec(NamedTuple):
    """One rank's share of an order: the positions rank, rank + replicas, and so on.

    If the positions do not divide evenly, `pad` gives all ranks equally many by reading past the
    end, and `drop` does so by leaving out the remainder. If both are set, `drop` wins.
    """

    replicas: int = 1
    rank: int = 0
    pad: bool = False
    drop: bool = False

    @classmethod
    def read(cls, replicas: int | None, rank: int | None, pad: bool, drop: bool) -> "ShardSpec":
        """Check a user's arguments, and take any that are None from the default process group."""
        if None in (replicas, rank) and not (dist.is_available() and dist.is_initialized()):
            raise ValueError("pass num_replicas and rank, or call init_process_group first")
        replicas = dist.get_world_size() if replicas is None else replicas
        replicas = read_count(replicas, "num_replicas", 1)
        rank = read_count(dist.get_rank() if rank is None else rank, "rank", 0, replicas - 1)
        return cls(replicas, rank, bool(pad), bool(drop))

    def count(self, remaining: int) -> int:
        """Return how many items this rank gets when `remaining` positions are left in the epoch."""
        rounds, rest = divmod(max(remaining, 0), self.replicas)
        gets_one_more = not self.drop and rest > (0 if self.pad else self.rank)
        return rounds + gets_one_more

    def total(self, length: int) -> int:
        """Return how many items all ranks together take from an epoch of `length` positions."""
        return self.count(length) * self.replicas if self.pad or self.drop else length
