"""Draws by priorities that change while the sampler runs."""

import base64
import math
import weakref
from typing import Any

import numpy as np
import torch

from jaxsample import SumTree, streams
from jaxsample._interop import (
    LIVE_CHUNKING,
    MESSAGES,
    Fault,
    PrioritySource,
    apply_update_in_place,
    check_update,
    in_range,
    locate_index,
    priorities_kernel,
    read_count,
    read_indices,
)
from torch_compat._addressing.seeds import SeedLike
from torch_compat._addressing.shards import ShardSpec
from torch_compat._addressing.state import State
from torch_compat._bridge.dlpack import as_tensor, to_host, to_torch
from torch_compat._bridge.runtime import on_private_cpu
from torch_compat._reading.orders import Order, Watcher
from torch_compat._reading.reader import Reader
from torch_compat._samplers.fixed import FixedSampler


class PrioritizedSampler(FixedSampler[int]):
    """Draws in proportion to `priorities ** alpha`, which `update` changes: see `js.SumTree`.

    Each index or batch is drawn with the priorities of that moment; a loader with workers draws
    a few batches ahead. Shards and batched forms in one process share the priorities. The saved
    state holds them all, so it takes O(n). Call `update` from the thread that iterates.

    Args:
        priorities: A priority for each item. Zero is never drawn, so a buffer can start as zeros.
        num_samples: Draws in an epoch; by default, the number of items.
        generator: A source for the seed.
        alpha: The exponent of the priorities.
        strata: Stratify each run of this many draws, such as a global batch.
        seed: Any Python integer, or a JAX key.

    Examples:
        >>> sampler = tc.PrioritizedSampler(torch.zeros(3), seed=0)
        >>> sampler.update([2], [0.5])
        >>> list(sampler)
        [2, 2, 2]
    """

    _saves_its_data = True
    _fixed: "_PriorityOrder"

    def __init__(
        self,
        priorities: Any,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        alpha: float = 1.0,
        strata: int = 1,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        strata = read_count(strata, "strata", 1)
        self._fixed = _PriorityOrder(to_host(priorities), num_samples, float(alpha), strata)

    @property
    def priorities(self) -> torch.Tensor:
        """A float64 copy of the current priorities."""
        return as_tensor(self._fixed.values)

    @property
    def max(self) -> float:
        """The largest priority, for new items: zero if there is none. It is rounded to float32."""
        with on_private_cpu():
            largest = float(self._fixed.tree().max)
        return largest if 0 < largest < math.inf else float(self._fixed.values.max())

    def get(self, indices: Any) -> torch.Tensor:
        """The priorities at `indices` as given, before `alpha`, in float64."""
        places, size = (
            np.asarray(read_indices(to_host(indices), "indices")),
            len(self._fixed.values),
        )
        if not in_range(places, size).all():
            raise IndexError(MESSAGES[Fault.INDEX_RANGE] + locate_index(to_host(indices), size))
        found = as_tensor(self._fixed.values[places])
        return found.to(indices.device) if isinstance(indices, torch.Tensor) else found

    def update(self, indices: Any, priorities: Any, *, where: Any = None) -> None:
        """Set priorities in O(log n) each. Of repeats the last wins; an error sets none.

        Where the booleans `where` are False, nothing is checked or updated.
        """
        self._fixed.update(to_host(indices), to_host(priorities), to_host(where))

    def importance_weights(self, indices: Any, beta: float, over: str = "batch") -> torch.Tensor:
        """`p ** -beta` as priorities now are, divided by the largest in the "batch" or "buffer"."""
        with on_private_cpu():
            weights = to_torch(self._fixed.tree().importance_weights(to_host(indices), beta, over))
        return weights.to(indices.device) if isinstance(indices, torch.Tensor) else weights


class _PriorityOrder(Order):
    """The values on the host are the truth. An interrupted change only drops their tree."""

    chunking = LIVE_CHUNKING

    def __init__(self, values: Any, length: int | None, alpha: float, strata: int) -> None:
        self._alpha, self._strata = alpha, strata
        self._tree: SumTree | None = self._build(values)
        self.values = np.array(values, np.float64)
        self._open_passes: weakref.WeakSet[Watcher] = weakref.WeakSet()
        size = len(self.values)
        stream = streams.Uniform(0, size, length)
        super().__init__(
            stream, sampler="PrioritizedSampler", size=size, alpha=alpha, strata=strata
        )

    def tree(self) -> SumTree:
        if self._tree is None:
            self._tree = self._build(self.values)
        return self._tree

    def update(self, indices: Any, values: Any, where: Any) -> None:
        tree = self.tree()
        with on_private_cpu():
            update = check_update(tree, indices, values, where)
            places, values = np.asarray(indices, np.intp), np.asarray(values, np.float64)
            if where is not None:
                places, values, mask = np.broadcast_arrays(places, values, np.asarray(where, bool))
                places, values = places[mask], values[mask]
            self._invalidate()
            self.values[places] = values
            self._tree = apply_update_in_place(tree, *update)

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        drawn = reader.read(
            priorities_kernel, first, count, PrioritySource(self.tree(), self._strata)
        )
        if drawn[0] >= len(self.values):
            raise ValueError("priorities are all zero: update some before drawing")
        return drawn

    def save(self) -> State:
        return {"priorities": base64.b64encode(self.values.astype("<f8").data).decode()}

    def restore(self, state: State) -> None:
        self._invalidate()
        self.values = np.frombuffer(base64.b64decode(state["priorities"]), "<f8").astype(float)

    def watch(self, watcher: Watcher) -> None:
        self._open_passes.add(watcher)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tree": None, "_open_passes": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _open_passes=weakref.WeakSet())

    def _build(self, values: Any) -> SumTree:
        with on_private_cpu():
            return SumTree.build(weights=values, alpha=self._alpha)

    def _invalidate(self) -> None:
        for open_pass in self._open_passes:
            open_pass.discard_unread()
        self._tree = None
