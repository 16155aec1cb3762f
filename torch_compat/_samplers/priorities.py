"""`PrioritizedSampler`, for prioritized replay: its priorities change while it runs."""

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
    ArrayInput,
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
from torch_compat._bridge.dlpack import as_tensor, to_host, to_torch
from torch_compat._bridge.runtime import on_private_cpu
from torch_compat._iteration.orders import PLACEHOLDER_SEED, OpenPass, Order
from torch_compat._iteration.reader import Reader
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._sampler_state.state import State
from torch_compat._samplers.fixed_order import FixedSampler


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

    _saves_priorities = True
    _fixed_order: "_PriorityOrder"

    def __init__(
        self,
        priorities: ArrayInput,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        alpha: float = 1.0,
        strata: int = 1,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        strata = read_count(strata, "strata", 1)
        self._fixed_order = _PriorityOrder(to_host(priorities), num_samples, float(alpha), strata)

    @property
    def priorities(self) -> torch.Tensor:
        """A float64 copy of the current priorities."""
        return as_tensor(self._fixed_order.values)

    @property
    def max(self) -> float:
        """The largest priority, rounded to float32, to give to new items. Zero if all are zero."""
        with on_private_cpu():
            largest = float(self._fixed_order.tree().max)
        # A priority outside float32's range rounds to zero or infinity, so use the exact one.
        return largest if 0 < largest < math.inf else float(self._fixed_order.values.max())

    def get(self, indices: ArrayInput) -> torch.Tensor:
        """Return the priorities at `indices` in float64, as they were given, before `alpha`."""
        host_indices = np.asarray(read_indices(to_host(indices), "indices"))
        size = len(self._fixed_order.values)
        if not in_range(host_indices, size).all():
            raise IndexError(MESSAGES[Fault.INDEX_RANGE] + locate_index(to_host(indices), size))
        found = as_tensor(self._fixed_order.values[host_indices])
        return found.to(indices.device) if isinstance(indices, torch.Tensor) else found

    def update(
        self, indices: ArrayInput, priorities: ArrayInput, *, where: ArrayInput | None = None
    ) -> None:
        """Set the priorities at `indices`, in O(log n) time each.

        If an index is repeated, its last priority wins. If the call raises, no priority is set.
        Where the booleans `where` are False, nothing is checked or updated.
        """
        self._fixed_order.update(to_host(indices), to_host(priorities), to_host(where))

    def importance_weights(
        self, indices: ArrayInput, beta: float, over: str = "batch"
    ) -> torch.Tensor:
        """Return `p ** -beta` at `indices`, where `p` is an item's current probability.

        The weights are divided by the largest in the "batch" or in the "buffer", as `over` says.
        """
        with on_private_cpu():
            weights = to_torch(
                self._fixed_order.tree().importance_weights(to_host(indices), beta, over)
            )
        return weights.to(indices.device) if isinstance(indices, torch.Tensor) else weights


class _PriorityOrder(Order):
    """An order that draws from the current priorities. Its stream supplies positions and a seed.

    The float64 array `values` is authoritative, and the `SumTree` is a cache of it. The tree is
    dropped before each change, so an interrupted change only means that the tree is built again.
    """

    chunking = LIVE_CHUNKING

    def __init__(self, values: ArrayInput, length: int | None, alpha: float, strata: int) -> None:
        self._alpha, self._strata = alpha, strata
        self._tree: SumTree | None = self._build_tree(values)
        self.values = np.array(values, np.float64)
        self._open_passes: weakref.WeakSet[OpenPass] = weakref.WeakSet()
        size = len(self.values)
        stream = streams.Uniform(PLACEHOLDER_SEED, size, length)
        super().__init__(
            stream, sampler="PrioritizedSampler", size=size, alpha=alpha, strata=strata
        )

    def tree(self) -> SumTree:
        """Return the tree of the current priorities, building it if it was dropped."""
        if self._tree is None:
            self._tree = self._build_tree(self.values)
        return self._tree

    def update(self, indices: ArrayInput, values: ArrayInput, where: ArrayInput | None) -> None:
        tree = self.tree()
        with on_private_cpu():
            update = check_update(tree, indices, values, where)
            host_indices, values = np.asarray(indices, np.intp), np.asarray(values, np.float64)
            if where is not None:
                host_indices, values, mask = np.broadcast_arrays(
                    host_indices, values, np.asarray(where, bool)
                )
                host_indices, values = host_indices[mask], values[mask]
            self._invalidate()
            self.values[host_indices] = values
            self._tree = apply_update_in_place(tree, *update)

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        drawn = reader.read(
            priorities_kernel, first, count, PrioritySource(self.tree(), self._strata)
        )
        if drawn[0] >= len(self.values):  # An all-zero tree gives indices that are out of range.
            raise ValueError("priorities are all zero: update some before drawing")
        return drawn

    def save_data(self) -> State:
        return {"priorities": base64.b64encode(self.values.astype("<f8").data).decode()}

    def restore_data(self, state: State) -> None:
        self._invalidate()
        self.values = np.frombuffer(base64.b64decode(state["priorities"]), "<f8").astype(float)

    def track_pass(self, open_pass: OpenPass) -> None:
        self._open_passes.add(open_pass)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tree": None, "_open_passes": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _open_passes=weakref.WeakSet())

    def _build_tree(self, values: ArrayInput) -> SumTree:
        with on_private_cpu():
            return SumTree.build(weights=values, alpha=self._alpha)

    def _invalidate(self) -> None:
        """Drop all that was computed from the priorities: the tree, and any unread draws."""
        for open_pass in self._open_passes:
            open_pass.discard_unread()
        self._tree = None
