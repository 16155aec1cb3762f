"""All that `torch_compat` needs from the core beyond its public names. It is not a public API.

`torch_compat` imports no other private module, and touches no private attribute of a core object.
So the rest of the core can change freely, as long as the names here keep their meaning. Most are
re-exported unchanged: limits, input readers, error messages, and the separate steps of a beam
search or an estimator, between which torch runs the user's model. The others are the small adapters
below. A function named `*_kernel` is a `Kernel`, which `start_chunk` evaluates at many positions.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms.alias_pool import MAX_POOL_ITEMS
from jaxsample._src.algorithms.gumbel_top_k import locate_distinct_fault, require_enough_items
from jaxsample._src.algorithms.sum_tree_draws import draw_by_priority
from jaxsample._src.algorithms.sum_tree_layers import Items
from jaxsample._src.algorithms.tree_descent import WeightTree
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import MAX_ITEMS, in_range, padded_size
from jaxsample._src.checks.enforce import Locate, enforce
from jaxsample._src.checks.faults import MESSAGES, Fault
from jaxsample._src.inputs.arguments import read_count, read_flag
from jaxsample._src.inputs.arrays import (
    is_list_of_numbers,
    locate_index,
    read_array,
    read_indices,
    read_where,
)
from jaxsample._src.inputs.weights_and_logits import (
    read_reals,
    read_weights,
    read_weights_or_logits,
)
from jaxsample._src.markov.matrix_inputs import (
    locate_step_fault,
    read_empty_rows,
    read_state_action,
    require_aligned,
    require_matrix_shape,
)
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.sampling.method_selection import draw_weighted, must_avoid_repeats
from jaxsample._src.sampling.segments import (
    Episodes,
    WindowSpec,
    draw_windows,
    read_episodes,
    require_episode_vectors,
    weigh_episodes,
)
from jaxsample._src.sampling.sum_tree import SumTree, apply_update
from jaxsample._src.token_decoding.beam_search import read_search_arguments
from jaxsample._src.token_decoding.beam_step import (
    Backpointers,
    Method,
    advance_beams,
    backtrack,
    initial_beams,
)
from jaxsample._src.types import AnyArray, ArrayInput
from jaxsample.estimators._averages import weighted_sum
from jaxsample.estimators._rule import RULES, Estimator, Rule, Sample, rule_for_weights
from jaxsample.estimators._surrogate import compute_terms, read_baseline, sample_mask, surrogate
from jaxsample.streams._balanced import number_classes
from jaxsample.streams._base import (
    MAX_EPOCH,
    MAX_EPOCH_LENGTH,
    ORDER_VERSION,
    PreparedEpoch,
    Stream,
    read_seed,
)
from jaxsample.streams._bucketed import Bucketed, share_last_batch
from jaxsample.streams._host_chunks import (
    LIVE_CHUNKING,
    Chunking,
    Kernel,
    finish_chunk,
    indices_kernel,
    prepare_epoch,
    seeds_kernel,
    settings_of_steps,
    start_chunk,
)
from jaxsample.streams._padded_weighted import PaddedWeighted
from jaxsample.streams._settings import Setting, Settings, read_settings
from jaxsample.streams._simple_orders import MAX_STREAM_ITEMS

__all__ = [
    "LIVE_CHUNKING",
    "MAX_EPOCH",
    "MAX_EPOCH_LENGTH",
    "MAX_ITEMS",
    "MAX_POOL_ITEMS",
    "MAX_STREAM_ITEMS",
    "MESSAGES",
    "ORDER_VERSION",
    "RULES",
    "AnyArray",
    "ArrayInput",
    "Backpointers",
    "Chunking",
    "Estimator",
    "Fault",
    "Kernel",
    "Locate",
    "Method",
    "PaddedWeighted",
    "PreparedEpoch",
    "PrioritySource",
    "Rule",
    "Sample",
    "Setting",
    "Settings",
    "Weights",
    "WindowSource",
    "WindowSpec",
    "advance_beams",
    "apply_update_in_place",
    "backtrack",
    "buckets_kernel",
    "check_update",
    "compute_terms",
    "draw_weighted",
    "enforce",
    "finish_chunk",
    "in_range",
    "indices_kernel",
    "initial_beams",
    "is_list_of_numbers",
    "locate_distinct_fault",
    "locate_index",
    "locate_step_fault",
    "must_avoid_repeats",
    "number_classes",
    "padded_size",
    "prepare_epoch",
    "priorities_kernel",
    "read_array",
    "read_baseline",
    "read_count",
    "read_empty_rows",
    "read_episodes",
    "read_flag",
    "read_indices",
    "read_reals",
    "read_search_arguments",
    "read_settings",
    "read_state_action",
    "read_weights",
    "read_weights_or_logits",
    "read_where",
    "require_aligned",
    "require_enough_items",
    "require_episode_vectors",
    "require_item_indices",
    "require_matrix_shape",
    "rule_for_weights",
    "sample_mask",
    "seed_as_integer",
    "seed_of_stream",
    "seeds_kernel",
    "settings_of_steps",
    "share_last_batch",
    "start_chunk",
    "surrogate",
    "weighted_sum",
    "windows_kernel",
    "with_order_version",
    "with_seed",
    "with_series_seed",
]


# Streams


def seed_as_integer(seed: Array | int) -> int:
    """The 64-bit seed that a stream takes from a PRNG key or from any Python integer."""
    return uint64.to_int(Wide(*read_seed(seed)))


def seed_of_stream(stream: Stream) -> int:
    return uint64.to_int(Wide(*stream._seed))


def with_seed(stream: Stream, seed: int) -> Stream:
    return stream._with(_seed=read_seed(seed))


def with_series_seed(stream: Stream, series: int) -> Stream:
    """The stream with an unrelated seed for each number `series`. Series 0 is the stream itself.

    An endless pass of a torch sampler runs through all the stream's epochs, so the sampler's own
    epoch cannot select one of them. It selects a series of epochs instead.
    """
    return stream._with(_seed=_series_seed(stream._seed, np.uint32(series))) if series else stream


@compiled()
def _series_seed(seed: Seed, series: Array) -> Seed:
    return derive_seed(seed, Purpose.SERIES, series)


def with_order_version(stream: Stream, version: int) -> Stream:
    """The stream with the orders of the `ORDER_VERSION` that a saved state records."""
    return stream._with_order_version(version)


def require_item_indices(stream: Stream) -> None:
    """Raise if the indices number something other than items, as those of `Bucketed` do."""
    stream._require_item_indices()


def buckets_kernel(stream: Bucketed, epoch: PreparedEpoch, position: Wide) -> Array:
    """The items of the batch at each position, with -1 in the slots that it leaves empty."""
    indices, mask, _ = stream._items_of(epoch.prepared, stream.at(epoch.prepared, position))
    return (indices + 1) * mask - 1


# Priorities


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class PrioritySource:
    """The data that `priorities_kernel` draws from.

    Attributes:
        tree: The priorities.
        strata: Each block of this many consecutive positions is a stratified sample, with one draw
            from each equal part of the total priority. With 1, the draws are independent.
    """

    tree: SumTree
    strata: int = dataclasses.field(metadata={"static": True})


def priorities_kernel(source: PrioritySource, epoch: PreparedEpoch, position: Wide) -> Array:
    """An item for each position, drawn in proportion to its priority."""
    return draw_by_priority(source.tree._layers.sums, epoch.seed, position, source.strata)


def check_update(
    tree: SumTree, indices: ArrayInput, priorities: ArrayInput, where: ArrayInput | None
) -> tuple[Array, Items]:
    """The first half of `SumTree.update`, which raises on bad input and changes nothing.

    It returns the arguments that `apply_update_in_place` takes after the tree.
    """
    return tree._read_update(indices, priorities, where, check=True)


apply_update_in_place = jax.jit(apply_update, donate_argnums=0)
"""The second half of `SumTree.update`. It reuses the given tree's memory, which invalidates it."""


# Windows of episodes


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class WindowSource:
    """The data that `windows_kernel` draws from: the episodes' lengths and a tree of weights."""

    tree: WeightTree
    lengths: Array
    spec: WindowSpec = dataclasses.field(metadata={"static": True})

    @classmethod
    def build(cls, episodes: Episodes, spec: WindowSpec, error_suffix: str) -> "WindowSource":
        """Weigh the episodes. Bad input raises an error whose message ends with `error_suffix`."""
        outcome = _weigh_episodes(episodes, spec)
        tree = enforce(
            "sample_segments",
            outcome,
            check=True,
            locate=lambda f: episodes.locate(f) + error_suffix,
        )
        return cls(tree, episodes.lengths, spec)


_weigh_episodes = compiled("spec")(weigh_episodes)


def windows_kernel(source: WindowSource, epoch: PreparedEpoch, position: Wide) -> Array:
    """A window for each position, as `(episode, start, stop)` along a new last axis."""
    episode, start = draw_windows(epoch.seed, source.tree, source.lengths, position, source.spec)
    return jnp.stack([episode, start, start + source.spec.window], axis=-1)
