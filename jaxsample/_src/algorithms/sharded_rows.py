"""Draws from rows whose categories are sharded over devices.

Each device builds a tree of sums over its own shard of the row. A draw with replacement chooses a
shard in proportion to its total, and then an item within that shard. Without replacement, each
shard runs Gumbel top-k, and the k highest of all the shards' scores are kept.

All shards rescale their weights by the maximum of the whole row, so their totals and scores can be
compared, and each shard has its own random key. The row's top k items are each in the top k of
their shard. So both methods have the same distribution as on one device.

Each device works on its own shard only. Devices exchange maxima, totals and candidate items, and
never the weights.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxsample._src.algorithms.gumbel_top_k import TopScores, gumbel_top_k, top_k_with_random_ties
from jaxsample._src.algorithms.tree_descent import WeightTree, build_tree
from jaxsample._src.backend.indexing import in_range
from jaxsample._src.backend.meshes import axis_names, compiler_mesh, is_manual
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.faults import BAD_INDEX
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.numerics.philox import Purpose, derive_seed, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights, is_valid_total
from jaxsample._src.types import AxisName

T = TypeVar("T")


def on_each_shard(
    kernel: Callable[[Array, Weights], T], key: Array, weights: Weights, axis: AxisName
) -> T:
    """Call `kernel(key, shard_of_weights)` under a `shard_map` that splits the categories.

    If the caller is already inside a `shard_map` over `axis`, `weights` is the shard, and the
    kernel is called directly. The kernel must return the same result on every shard.
    """
    if is_manual(axis):
        return kernel(key, weights)
    mesh, names = compiler_mesh(weights), axis_names(axis)
    if mesh is None or not names <= set(mesh.axis_names):
        raise ValueError(f"axis_name {axis!r} is not an axis of the mesh that the weights lie on")
    specs = PartitionSpec(), PartitionSpec(*[None] * len(weights.batch_shape), axis)
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(kernel, in_specs=specs, out_specs=PartitionSpec(), axis_names=names)
        return mapped(key, weights)


@dataclasses.dataclass(frozen=True)
class RowShard:
    """This device's shard of each row, rescaled by the maximum of the whole row.

    It is for use inside `on_each_shard`. Its methods take and return indices into the whole row.
    """

    axis: AxisName
    tree: WeightTree  # over this shard's items only
    row_max: Array  # [*batch], over all shards
    totals: Array  # [*batch, shards], the total mass of every shard

    @classmethod
    def of(cls, weights: Weights, axis: AxisName) -> "RowShard":
        # Raises if an index into the whole row would not fit an int32.
        read_count(weights.size * lax.axis_size(axis), "the number of categories")
        row_max = lax.pmax(weights.row_max(), axis)
        tree = build_tree(weights, row_max)
        return cls(axis, tree, row_max, _all_gather_replicated(tree.total[..., None], axis))

    @property
    def total(self) -> Array:
        return self.totals.sum(axis=-1)

    @property
    def offset(self) -> Array:
        """The index, in the whole row, of this shard's first item."""
        return lax.axis_index(self.axis) * self.tree.weights.size

    def faults(self) -> Array:
        return self.tree.weights.faults(self.row_max, self.total)

    def shard_key(self, key: Array) -> Array:
        """Derive a raw key for this shard from the key that all shards share."""
        return jnp.stack(derive_seed(seed_of(key), Purpose.SHARD, lax.axis_index(self.axis)))

    def with_replacement(self, key: Array, draw: Callable[[Array, WeightTree], Array]) -> Array:
        """Draw a shard in proportion to its total, and take the item that the chosen shard drew.

        `draw(key, tree)` returns indices drawn with replacement. Every device chooses the same
        shards, because it uses the same key and totals.
        """
        chosen_shard = draw(key, build_tree(Weights(self.totals)))
        is_chosen = chosen_shard == lax.axis_index(self.axis)
        local_items = jnp.where(is_chosen, draw(self.shard_key(key), self.tree) + self.offset, 0)
        return jnp.where(is_valid_total(self.total), lax.psum(local_items, self.axis), BAD_INDEX)

    def gumbel_top_k(self, key: Array, k: int) -> TopScores:
        """Gumbel top-k over the whole row. A row of fewer than k items gives fewer results."""
        local_top = gumbel_top_k(
            seed_of(self.shard_key(key)), self.tree, min(k, self.tree.weights.size)
        )
        local_top = local_top._replace(indices=local_top.indices + self.offset)
        candidates = jax.tree.map(lambda part: _all_gather_replicated(part, self.axis), local_top)

        def rank(row_number: Array, row: TopScores) -> Array:
            count = min(k, len(row.scores))
            return top_k_with_random_ties(
                seed_of(key), row_number, row.scores, count, row.remainders
            )

        order = map_rows(rank, self.row_max.shape, candidates)
        return jax.tree.map(lambda part: jnp.take_along_axis(part, order, -1), candidates)

    def log_probs(self, weights: Weights, indices: Array) -> Array:
        """The log-probabilities of `indices`, differentiable in this shard's `weights`."""
        total = lax.psum(weights.differentiable_total(self.row_max, self.tree.total), self.axis)
        local_indices = indices - self.offset
        local_log_probs = weights.log_probs(self.row_max, total, local_indices)
        return lax.psum(
            jnp.where(in_range(local_indices, weights.size), local_log_probs, 0), self.axis
        )

    def log_mass_without(self, indices: Array) -> Array:
        """The log of the whole row's mass, leaving out the `[*batch, k]` indices."""
        local_log_mass = self.tree.log_mass_without(indices - self.offset)
        return jax.nn.logsumexp(
            _all_gather_replicated(local_log_mass[..., None], self.axis), axis=-1
        )


def _all_gather_replicated(part: Array, axis: AxisName) -> Array:
    """Concatenate every shard's `part` along the last axis.

    This uses `psum` rather than `all_gather`, so that `shard_map` knows that the result is the same
    on every shard.
    """
    is_own = lax.iota(np.int32, lax.axis_size(axis))[:, None] == lax.axis_index(axis)
    return lax.collapse(lax.psum(jnp.where(is_own, part[..., None, :], 0), axis), part.ndim - 1)
