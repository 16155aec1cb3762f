"""Draws from categories that are split over devices. Only totals and candidates travel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxsample._src.algorithms.gumbel_top_k import TopScores, gumbel_top_k, top_k_with_random_ties
from jaxsample._src.algorithms.tree_descent import WeightTree, build_tree
from jaxsample._src.backend.indexing import in_range
from jaxsample._src.backend.meshes import axis_names, is_manual, shared_mesh
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.faults import BAD_INDEX
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.numerics.philox import Purpose, derive_seed, seed_of
from jaxsample._src.numerics.weights import Weights, is_valid_total


def on_each_shard(
    kernel: Callable[[Array, Weights], Any], key: Array, weights: Weights, axis: Any
) -> Any:
    """Run `kernel` with `axis` manual, unless the caller's `shard_map` has made it so."""
    if is_manual(axis):
        return kernel(key, weights)
    mesh, names = shared_mesh(weights), axis_names(axis)
    if mesh is None or not names <= set(mesh.axis_names):
        raise ValueError(f"axis_name {axis!r} is not an axis of the mesh that the weights lie on")
    specs = PartitionSpec(), PartitionSpec(*[None] * len(weights.batch_shape), axis)
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(kernel, in_specs=specs, out_specs=PartitionSpec(), axis_names=names)
        return mapped(key, weights)


@dataclasses.dataclass(frozen=True)
class RowShard:
    """This device's part of each row, on the scale of the whole row."""

    axis: Any
    tree: WeightTree
    row_max: Array
    totals: Array  # [*batch, shards]

    @classmethod
    def of(cls, weights: Weights, axis: Any) -> "RowShard":
        read_count(weights.size * lax.axis_size(axis), "the number of categories")
        row_max = lax.pmax(weights.row_max(), axis)
        tree = build_tree(weights, row_max)
        return cls(axis, tree, row_max, _collect(tree.total[..., None], axis))

    @property
    def total(self) -> Array:
        return self.totals.sum(axis=-1)

    @property
    def offset(self) -> Array:
        return lax.axis_index(self.axis) * self.tree.weights.size

    def faults(self) -> Array:
        return self.tree.weights.faults(self.row_max, self.total)

    def own_key(self, key: Array) -> Array:
        return jnp.stack(derive_seed(seed_of(key), Purpose.SHARD, lax.axis_index(self.axis)))

    def with_replacement(self, key: Array, draw: Callable[[Array, WeightTree], Array]) -> Array:
        """Draw a shard by its total, and take that shard's own draw."""
        chosen = draw(key, build_tree(Weights(self.totals)))
        is_chosen = chosen == lax.axis_index(self.axis)
        own = jnp.where(is_chosen, draw(self.own_key(key), self.tree) + self.offset, 0)
        return jnp.where(is_valid_total(self.total), lax.psum(own, self.axis), BAD_INDEX)

    def race(self, key: Array, k: int) -> TopScores:
        """The first k of all shards' first k, of which there may be fewer."""
        own = gumbel_top_k(seed_of(self.own_key(key)), self.tree, min(k, self.tree.weights.size))
        own = own._replace(indices=own.indices + self.offset)
        everyone = jax.tree.map(lambda part: _collect(part, self.axis), own)

        def rank(number: Array, row: TopScores) -> Array:
            count = min(k, len(row.scores))
            return top_k_with_random_ties(seed_of(key), number, row.scores, count, row.remainders)

        order = map_rows(rank, self.row_max.shape, everyone)
        return jax.tree.map(lambda part: jnp.take_along_axis(part, order, -1), everyone)

    def log_probs(self, weights: Weights, indices: Array) -> Array:
        """Of indices into the whole row. Differentiable in this shard's `weights`."""
        total = lax.psum(weights.total(self.row_max, self.tree.total), self.axis)
        own = indices - self.offset
        found = weights.log_probs(self.row_max, total, own)
        return lax.psum(jnp.where(in_range(own, weights.size), found, 0), self.axis)

    def log_mass_without(self, indices: Array) -> Array:
        own = self.tree.log_mass_without(indices - self.offset)
        return jax.nn.logsumexp(_collect(own[..., None], self.axis), axis=-1)


def _collect(part: Array, axis: Any) -> Array:
    """Every shard's part along the last axis. Unlike `all_gather`, it is typed as replicated."""
    is_own = lax.iota(np.int32, lax.axis_size(axis))[:, None] == lax.axis_index(axis)
    return lax.collapse(lax.psum(jnp.where(is_own, part[..., None, :], 0), axis), part.ndim - 1)
