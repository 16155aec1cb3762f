"""`SumTree`, which draws from weights that change, as in prioritized replay.

This module reads and checks the arguments. `algorithms.sum_tree_layers` stores and updates the
sums, and `algorithms.sum_tree_draws` draws from them. An item's priority is its weight as given.
Its mass is `priority ** alpha`, stored as a mantissa and an exponent so that it may have any scale.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms import sum_tree_layers
from jaxsample._src.algorithms.sum_tree_draws import draw_by_priority, priority_fault
from jaxsample._src.algorithms.sum_tree_layers import Items, Layers, Scaled
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import in_place, materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, in_range, only_where
from jaxsample._src.backend.jax_export import exportable, planned_size
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.checks.enforce import Check, enforce, suggest_where_unless_given
from jaxsample._src.checks.faults import Fault, Report, fault_where, report_worst
from jaxsample._src.inputs.arguments import read_count, read_flag, read_shape
from jaxsample._src.inputs.arrays import locate_index, read_array, read_indices, read_where
from jaxsample._src.inputs.weights_and_logits import read_reals, read_unscaled
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.float_bits import power_of_two
from jaxsample._src.numerics.philox import seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.sampling.categorical import EVERY_ROW, draw_from_whole_rows
from jaxsample._src.types import AnyArray, ArrayInput, Shape

_MAX_ALPHA = 16  # the exponent of `priority ** alpha` must fit in int16
_MAX_SIZE = 2**30


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SumTree:
    """Priorities that can be updated and drawn from in O(log n). A frozen pytree.

    An update recomputes each sum from its children, so the sums never drift, and are the same as
    those of a newly built tree. `update` works in place inside `scan`, or under `jit` if the tree
    is donated; otherwise it copies the tree. No gradient flows through a tree.

    Attributes:
        size: The number of items, up to 2**30.
        alpha: Item i is drawn in proportion to `weights[i] ** alpha`, and never if its weight is
            zero.

    Examples:
        >>> tree = js.SumTree.empty(4).update([1, 3], [2.0, 6.0])
        >>> tree.total
        Array(8., dtype=float32)
        >>> tree.sample(jax.random.key(0), 4, stratified=True)
        Array([1, 3, 3, 3], dtype=int32)
    """

    _layers: Layers
    size: int = dataclasses.field(metadata={"static": True})
    alpha: float = dataclasses.field(metadata={"static": True})

    @classmethod
    def build(cls, *, weights: ArrayInput, alpha: float = 1.0, check: Check = True) -> "SumTree":
        """Build a tree from a vector of weights, in O(n). The weights may all be zero."""
        values = read_array(weights)
        if values.ndim != 1:
            raise ValueError(f"weights must be a vector, got shape {values.shape}; use jax.vmap")
        read_count(len(values), "the number of weights", 1, _MAX_SIZE)
        if not 0 <= alpha <= _MAX_ALPHA:
            raise ValueError(f"alpha must be between 0 and {_MAX_ALPHA}, got {alpha}")
        outcome = _build(Scaled(*read_unscaled(values)), float(alpha))
        return enforce("SumTree.build", outcome, check, Weights(values).locate)

    @classmethod
    def empty(cls, size: int, *, alpha: float = 1.0) -> "SumTree":
        """Build a tree of zero weights, to be filled by `update`."""
        zeros = np.zeros(read_count(size, "size", 1, _MAX_SIZE), np.float32)
        return cls.build(weights=zeros, alpha=alpha, check=False)

    @property
    def total(self) -> Array:
        """The sum of `weights ** alpha`, as a float32.

        Draws stay correct even if this value overflows or underflows.
        """
        return _total(self)

    @property
    def max(self) -> Array:
        """The largest priority that the tree holds, or zero if it is empty. It costs O(1)."""
        return _max(self)

    def get(self, indices: ArrayInput) -> Array:
        """Return the priorities at `indices` in float32, as given and not raised to `alpha`.

        An index out of range gives NaN.
        """
        return _get(*self._read_items(indices), self.size)

    def update(
        self,
        indices: ArrayInput,
        new_weights: ArrayInput,
        *,
        where: ArrayInput | None = None,
        check: Check = True,
    ) -> "SumTree":
        """Return a tree with new weights at `indices`. If an index repeats, its last weight wins.

        Args:
            indices: Integers of any shape.
            new_weights: Priorities that broadcast to that shape.
            where: Booleans that broadcast to that shape. Where it is False, nothing is checked or
                updated.
            check: Raise on a bad index or weight. Without it, all of that update's items are
                marked bad: every draw is `iinfo(int32).max` until each has been updated again.
        """
        return apply_update(self, *self._read_update(indices, new_weights, where, check))

    def sample(
        self, key: Array, sample_shape: Shape = (), *, stratified: bool = False, check: Check = True
    ) -> Array:
        """Draw int32 indices, with replacement. Drawing from an all-zero tree is an error.

        With `stratified`, each draw comes from its own equal slice of the total, in order.
        """
        self._require_unbatched()
        shape = read_shape(sample_shape, "sample_shape")
        outcome = _sample(key, self, shape, read_flag(stratified, "stratified"))
        return enforce("SumTree.sample", outcome, check)

    def log_prob(self, indices: ArrayInput) -> Array:
        """Return the log-probability of drawing each index, or NaN for one out of range."""
        return _log_prob(self, *self._read_items(indices))

    def importance_weights(
        self, indices: ArrayInput, beta: Array | float, over: str = "batch"
    ) -> Array:
        """Return `p ** -beta` for each index, where p is its probability, scaled to at most 1.

        With `over="batch"`, the weights are divided by the largest among `indices`. With "buffer",
        they are divided by the weight of the rarest item that the tree can draw. An item whose
        priority has become zero since it was drawn gets zero, and an index out of range gets NaN.
        """
        if over not in ("batch", "buffer"):
            raise ValueError(f'over must be "batch" or "buffer", got {over!r}')
        return _importance_weights(self, *self._read_items(indices), beta, over)

    def _require_unbatched(self) -> None:
        if self._layers.priorities.ndim > 1:
            raise ValueError("this is a batch of trees, as jax.vmap makes: use it under jax.vmap")

    def _read_items(self, indices: ArrayInput) -> tuple[AnyArray, Items]:
        """Return the indices as int32, and the priorities and masses that are stored at them."""
        self._require_unbatched()
        indices = read_indices(indices, "indices")
        return indices, sum_tree_layers.read(self._layers, indices)

    def _read_update(
        self, indices: ArrayInput, new_weights: ArrayInput, where: ArrayInput | None, check: Check
    ) -> tuple[Array, Items]:
        """Check an update, and return the flat indices and items that `apply_update` takes.

        The check comes before the tree is touched. A traced check passes its result through a
        `cond`, which would cost O(n) if that result were the tree.
        """
        indices_read, old = self._read_items(indices)
        values = read_reals(new_weights, "weights")
        mask = read_where(where, indices_read.shape)

        def locate(fault: Fault) -> str:
            if fault == Fault.INDEX_RANGE:
                return locate_index(indices, self.size, mask)
            return Weights(values if mask is None else np.where(mask, values, 0)).locate(fault)

        outcome = _prepare_update(
            indices_read, old, Scaled(*read_unscaled(values)), mask, self.size, self.alpha
        )
        return enforce("SumTree.update", outcome, check, locate, suggest_where_unless_given(where))


@compiled("alpha")
def _build(weights: Scaled, alpha: float) -> tuple[SumTree, Report]:
    items, faults = sum_tree_layers.as_items(weights, alpha)
    tree = SumTree(sum_tree_layers.build(items), size=len(items.priorities), alpha=alpha)
    return tree, report_worst(faults, preposition="at index")


@compiled("size", "alpha")
def _prepare_update(
    indices: Array, old: Items, weights: Scaled, where: Array | None, size: int, alpha: float
) -> tuple[tuple[Array, Items], Report]:
    """Return the flat indices and new items of an update, and a report of any bad value.

    The values in `old`, the items that are being replaced, are not used. The returned indices are
    made to depend on them, so that XLA reads the tree before it writes and need not copy it.
    """
    items, faults = jax.tree.map(materialize, sum_tree_layers.as_items(weights, alpha))
    if jnp.broadcast_shapes(indices.shape, faults.shape) != indices.shape:
        raise ValueError(
            f"got weights of shape {faults.shape} for indices of shape {indices.shape}"
        )
    faults = fault_where(~in_range(indices, size), Fault.INDEX_RANGE, faults)
    report = report_worst(only_where(where, faults), preposition="at position")
    # With checks off, one bad value marks every item of the update as bad, with a NaN mass.
    mantissa = jnp.where(report.is_clean, items.masses.mantissa, np.nan)
    items = items._replace(masses=items.masses._replace(mantissa=mantissa))
    clipped = sum_tree_layers.order_after_read(old, indices.clip(0, size - 1))
    update = sum_tree_layers.mark_skipped(clipped, where), items
    return jax.tree.map(lambda part: jnp.broadcast_to(part, indices.shape).ravel(), update), report


@compiled()
def apply_update(tree: SumTree, indices: Array, new_items: Items) -> SumTree:
    """Store the items that `SumTree._read_update` returned, and recompute the sums above them."""
    update = functools.partial(sum_tree_layers.update, indices=indices, new_items=new_items)
    layers = tree_varying_like(tree._layers, indices, new_items)
    return dataclasses.replace(tree, _layers=in_place(update, layers))


@compiled("shape", "stratified")
def _sample(
    key: Array, tree: SumTree, shape: tuple[int, ...], stratified: bool
) -> tuple[Array, Report]:
    sums = tree._layers.sums
    report = report_worst(priority_fault(sums))
    # A large batch goes to the ordinary categorical draw. That needs all the masses on the root's
    # scale, which costs O(n). `sums[0]` holds the items' masses, and `sums[-1]` is the root.
    min_bulk_draws = max(
        tree.size // tuning.MAX_ITEMS_PER_BULK_DRAW, tuning.MIN_BULK_PRIORITY_DRAWS
    )
    if not stratified and planned_size(shape) >= min_bulk_draws:
        scales = power_of_two(sums[0].exponent.astype(np.int32) - sums[-1].exponent)
        masses = Weights(sums[0].mantissa * scales)
        return draw_from_whole_rows(key, masses, shape, EVERY_ROW)[0], report
    strata = jax.core.max_dim(math.prod(shape), 1) if stratified else 1
    position = uint64.from_word(counters(shape))
    return draw_by_priority(sums, seed_of(key), position, strata), report


@compiled()
def _total(tree: SumTree) -> Array:
    return sum_tree_layers.as_float(tree._layers.sums[-1])[..., 0]


@compiled()
def _max(tree: SumTree) -> Array:
    is_bad = jnp.isnan(tree._layers.sums[-1].mantissa[..., 0])  # any bad item makes the root NaN
    return jnp.where(is_bad, np.nan, sum_tree_layers.largest_priority(tree._layers))


@compiled("size")
def _get(indices: Array, items: Items, size: int) -> Array:
    is_bad = jnp.isnan(items.masses.mantissa) | ~in_range(indices, size)
    return jnp.where(is_bad, np.nan, items.priorities)


def _log_prob_of_mass(tree: SumTree, mass: Scaled) -> Array:
    """Return `log(mass / total)`. The exponents are handled apart, so that nothing underflows."""
    root = tree._layers.sums[-1]
    exponent_difference = mass.exponent.astype(np.float32) - root.exponent[0]
    return jnp.log(mass.mantissa / root.mantissa[0]) + exponent_difference * math.log(2)


@compiled()
def _log_prob(tree: SumTree, indices: Array, items: Items) -> Array:
    return jnp.where(in_range(indices, tree.size), _log_prob_of_mass(tree, items.masses), np.nan)


@compiled("over")
def _importance_weights(
    tree: SumTree, indices: Array, items: Items, beta: Array, over: str
) -> Array:
    log_probs = _log_prob(tree, indices, items)
    rarest = log_probs.min(initial=0, where=log_probs > -np.inf)
    if over == "buffer":
        # The lightest mass is stored only approximately. The batch stays in the minimum, so that
        # this error cannot lift a weight above 1.
        lightest = sum_tree_layers.lightest_mass(tree._layers)
        rarest = jnp.minimum(rarest, _log_prob_of_mass(tree, lightest))
    return jnp.where(log_probs != -np.inf, jnp.exp(beta * (rarest - log_probs)), 0)
