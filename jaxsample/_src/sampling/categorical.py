"""`categorical`, which draws with replacement from weights that are used only once."""

import functools

from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import cheapest_pool_height, pool_and_descent
from jaxsample._src.algorithms.folded_descent import draw_by_folding
from jaxsample._src.algorithms.sharded_rows import RowShard, on_each_shard
from jaxsample._src.algorithms.tree_descent import WeightTree, build_tree
from jaxsample._src.backend import tuning
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, only_where
from jaxsample._src.backend.jax_export import planned_size
from jaxsample._src.backend.meshes import last_axis_name
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.enforce import Check, enforce, suggest_where_unless_given
from jaxsample._src.checks.faults import Report, report_worst
from jaxsample._src.inputs.arguments import read_shape
from jaxsample._src.inputs.arrays import read_where
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.philox import seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.types import AnyArray, ArrayInput, AxisName, Shape

EVERY_ROW = None  # the `where` that leaves out no row


def categorical(
    key: Array,
    *,
    weights: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    sample_shape: Shape = (),
    where: ArrayInput | None = None,
    axis_name: AxisName | None = None,
    check: Check = True,
) -> Array:
    """Draw indices from each row of `weights` or `logits`, with replacement.

    Item i is drawn with a probability within `1e-5 * p_i + 1e-15` of the true one, and a zero
    weight is never drawn. A few draws from n items cost O(n), plus O(log n) each; many cost
    O(n), plus O(1) each. To draw from the same weights again and again, build an `AliasTable`.

    Args:
        key: A PRNG key, typed or raw.
        weights: `[*batch, n]`, non-negative and of any scale.
        logits: `[*batch, n]`, unnormalised log-probabilities; `-inf` masks an item.
        sample_shape: The shape of the draws from each row.
        where: Booleans that broadcast to `[*batch]`. A row where it is False is not checked, and
            gives 0. The other rows' draws do not depend on it.
        axis_name: The mesh axis along which the categories are split. Devices then exchange only
            their totals and their own draws, not their weights. It is needed inside `shard_map`,
            and under `jit` on an automatic mesh; elsewhere it is read from the array. All shards
            must pass the same key.
        check: Raise on bad values. Without it, a bad row gives `iinfo(int32).max`.

    Returns:
        int32 indices of shape `[*sample_shape, *batch]`.

    Examples:
        >>> js.categorical(jax.random.key(0), weights=[[0, 5, 0], [0, 0, 1e-60]])
        Array([1, 2], dtype=int32)
    """
    rows = read_weights(weights, logits, axis_name=axis_name)
    shape, mask = read_shape(sample_shape, "sample_shape"), read_where(where, rows.batch_shape)
    locate = functools.partial(rows.locate, rows=mask)
    outcome = draw_with_replacement(key, rows, shape, mask, axis_name)
    return enforce("categorical", outcome, check, locate, suggest_where_unless_given(where))


def draw_with_replacement(
    key: Array,
    weights: Weights,
    shape: tuple[int, ...],
    where: AnyArray | None = None,
    axis: AxisName | None = None,
) -> tuple[Array, Report]:
    """Return `[*shape, *batch]` indices and a report of any bad row.

    `axis` is the mesh axis along which the categories are split. By default it is read from the
    sharding of the weights. A row where `where` is False gives 0 and is not reported.
    """
    axis = axis or last_axis_name(weights.values)
    if axis is None:
        return draw_from_whole_rows(key, weights, shape, where)
    return _draw_from_sharded_rows(key, weights, shape, where, axis)


@compiled("shape", batch_last=True)
def draw_from_whole_rows(
    key: Array, weights: Weights, shape: tuple[int, ...], where: Array | None
) -> tuple[Array, Report]:
    """Like `draw_with_replacement`, for rows that are not split over devices."""
    max_folded_draws = max(1, weights.size // tuning.MIN_ITEMS_PER_FOLDED_DRAW)
    if 0 < planned_size(shape) <= max_folded_draws:
        indices, faults = draw_by_folding(seed_of(key), weights, shape)
    else:
        tree = build_tree(weights)
        indices, faults = draw_from_trees(key, tree, shape), tree.faults()
    return only_where(where, indices), report_worst(only_where(where, faults))


@compiled("shape", "axis", batch_last=True)
def _draw_from_sharded_rows(
    key: Array, weights: Weights, shape: tuple[int, ...], where: Array | None, axis: AxisName
) -> tuple[Array, Report]:
    def draw_on_shard(key: Array, weights: Weights) -> tuple[Array, Array]:
        shard = RowShard.of(weights, axis)
        indices = shard.with_replacement(key, functools.partial(draw_from_trees, shape=shape))
        return indices, shard.faults()

    indices, faults = on_each_shard(draw_on_shard, key, lax.stop_gradient(weights), axis)
    return only_where(where, indices), report_worst(only_where(where, faults))


def draw_from_trees(key: Array, tree: WeightTree, shape: tuple[int, ...]) -> Array:
    """Draw `[*shape, *batch]` indices from `tree`, which holds one tree for each row.

    A few draws descend from the root. If there are enough draws to repay building an alias pool,
    the pool chooses among the nodes at some height, and the descents start from those.
    """
    seed, draw_numbers = seed_of(key), counters(shape)
    height = cheapest_pool_height(tree.weights, planned_size(shape + tree.row_max.shape))
    return map_rows(
        lambda row_number, row: pool_and_descent(row, height)(seed, (draw_numbers, row_number), ()),
        tree.row_max.shape,
        tree,
        out_axis=len(shape),
    )
