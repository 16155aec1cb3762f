"""Alias pools for the rows of a sparse matrix, in memory proportional to its stored entries.

Each row uses the alias method of `algorithms.alias_pool`, with its stored entries as the items. A
row of d entries has 2d equal slots, and an entry of probability p is owed a share of `2 * d * p` of
them. The fraction of the share is the chance that the entry keeps its own slot, and the whole part
is its number of copies in the row's pool, from which all other outcomes draw. The rows' entries and
pools lie end to end in flat arrays, with offsets as in the CSR format.

The draws are as exact as those from a dense row. Each row is rescaled by its own maximum, and its
total is a pairwise sum, so a long row does not lose its light entries. An entry below about 1e-38
of its row's weight counts as zero.

Building sorts the entries, and then costs O(entries * log d + rows), where d is the longest row's
length. A draw costs O(1), and a log-probability takes a binary search in O(log d).
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import (
    MAX_POOL_ITEMS,
    draw_from_pool,
    fill_pool,
    split_shares,
)
from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped, in_range
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.prefix_sums import prefix_sum
from jaxsample._src.checks.faults import (
    Fault,
    Report,
    describe_index,
    first_true_index,
    report_worst,
)
from jaxsample._src.inputs.weights_and_logits import read_ragged
from jaxsample._src.numerics.derivatives import with_derivatives_of
from jaxsample._src.numerics.philox import Words
from jaxsample._src.numerics.rescaled_weights import Weights, is_valid_total
from jaxsample._src.types import AnyArray


class Edges(NamedTuple):
    """The stored entries of a matrix, sorted by row and then by successor (the column).

    `rows` and `successors` are int32 vectors of JAX or NumPy. A matrix with actions has its state
    and action axes flattened into one row number. An entry that is only padding has a row number
    one past the last.
    """

    rows: Any
    successors: Any
    weights: Weights


@exportable
class SparseAliasPool(NamedTuple):
    """The alias pools of all rows, laid end to end. A bad row has an empty pool."""

    starts: Array  # [rows + 1], where each row begins in `shares` and `targets`
    pool_starts: Array  # [rows + 1], where each row begins in `pool`
    shares: Array  # how many of its row's slots each entry is owed; differentiable in the weights
    targets: Array  # the successor that each entry leads to
    pool: Array  # each entry's successor, repeated `floor(share)` times

    def draw(self, words: Words, row: tuple[Array]) -> Array:
        """Draw a successor from each row. `row` is a tuple to match `AliasPool.draw`."""
        start = gather_clipped(self.starts, *row)
        pool_start = gather_clipped(self.pool_starts, *row)

        def read_slot(slot: Array) -> tuple[Array, Array]:
            share = gather_clipped(self.shares, start + slot)
            return share - jnp.floor(share), gather_clipped(self.targets, start + slot)

        return draw_from_pool(
            words,
            gather_clipped(self.starts, row[0] + 1) - start,
            gather_clipped(self.pool_starts, row[0] + 1) - pool_start,
            read_slot,
            lambda place: gather_clipped(self.pool, pool_start + place),
        )


def read_edges(matrix: Any, empty_rows_stay: bool) -> Edges:
    """Read the entries of a SciPy sparse array or matrix, or of a JAX `BCOO` or `BCSR`.

    With `empty_rows_stay`, each row with no weight gets an entry that leads to its own state.
    """
    shape = matrix.shape
    if math.prod(shape[:-1]) >= MAX_ITEMS or shape[-1] > MAX_ITEMS:
        raise ValueError(f"a sparse matrix must have under {MAX_ITEMS} rows and columns")
    # NumPy sorts far quicker than XLA's CPU backend, so only traced entries are handled in JAX.
    xp: ModuleType = np
    if hasattr(matrix, "tocoo"):
        _require_entries(matrix.nnz, minimum=0)
        entries = matrix.tocoo()
        coordinates, values = entries.coords, entries.data
    else:
        _require_entries(matrix.data.size, minimum=0)
        entries = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
        if entries.n_batch or entries.n_dense:
            entries = entries.update_layout(n_batch=0, n_dense=0)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in (entries.data, entries.indices)):
            xp = jnp
        coordinates, values = xp.asarray(entries.indices).T, xp.asarray(entries.data)
    with default_promotion():
        rows, successors = _flatten_coordinates(xp, coordinates, shape)
        if empty_rows_stay:
            rows, successors, values = _with_self_loops(xp, rows, successors, values, shape)
    _require_entries(len(values), minimum=1)
    order: AnyArray
    if xp is np:  # the row and the successor are packed into one 64-bit sort key
        order = np.argsort((rows.astype(np.int64) << 32) | successors.view(np.uint32), stable=True)
    else:
        order = jnp.lexsort((successors, rows))
    rows, row_count = rows[order], math.prod(shape[:-1])
    return Edges(rows, successors[order], read_ragged(values[order], rows, row_count + 1))


def _require_entries(count: int, minimum: int) -> None:
    if not minimum <= count <= MAX_POOL_ITEMS:
        raise ValueError(f"a sparse matrix needs 1 to {MAX_POOL_ITEMS} entries, got {count}")


def _flatten_coordinates(
    xp: ModuleType, coordinates: Any, shape: tuple[int, ...]
) -> tuple[Any, Any]:
    """Return each entry's flat row number and its successor, given its index on each axis.

    JAX's sparse formats pad with indices that are out of range. Such an entry gets the row number
    one past the last. `xp` is `np` or `jnp`, whichever the arrays belong to.
    """
    rows: Any = 0
    is_in_range: Any = True
    for axis, size in enumerate(shape):
        part = coordinates[axis].astype(np.int32)
        is_in_range &= in_range(part, size)
        rows = rows * size + part if axis < len(shape) - 1 else rows
    successors = part  # the index on the last axis
    return xp.where(is_in_range, rows, np.int32(math.prod(shape[:-1]))), successors


def _with_self_loops(
    xp: ModuleType, rows: Any, successors: Any, values: Any, shape: tuple[int, ...]
) -> tuple[Any, Any, Any]:
    """Append an entry of weight 1 that leads from each empty row to its own state."""
    row_count = math.prod(shape[:-1])
    loop_rows: AnyArray
    if xp is np:
        is_empty = np.bincount(rows[values != 0], minlength=row_count + 1)[:row_count] == 0
        loop_rows = np.flatnonzero(is_empty).astype(np.int32)
    else:
        # XLA flushes subnormals, so `values != 0` would miss them. Their mantissas are not zero.
        is_nonzero = Weights(values).mantissa_and_exponent()[0] != 0
        is_empty = jax.ops.segment_sum(is_nonzero.astype(np.int32), rows, row_count) == 0
        # An empty row's stored zeros become constants, so that they get no gradient.
        values = jnp.where(gather_clipped(is_empty, rows), jnp.zeros_like(values), values)
        # Traced shapes are fixed, so each row adds an entry, which is padding unless it is empty.
        loop_rows = jnp.where(is_empty, lax.iota(np.int32, row_count), row_count)
    own_states = loop_rows // math.prod(shape[1:-1])
    added = loop_rows, own_states, xp.ones(len(loop_rows), values.dtype)
    return jax.tree.map(lambda *parts: xp.concatenate(parts), (rows, successors, values), added)


def build_sparse_pool(edges: Edges, row_shape: tuple[int, ...]) -> tuple[SparseAliasPool, Report]:
    """Build every row's alias pool. `row_shape` is the matrix's shape without its last axis."""
    (rows, successors, weights), row_count = edges, math.prod(row_shape)
    degrees = jax.ops.segment_sum(jnp.ones_like(rows), rows, row_count, indices_are_sorted=True)
    starts = jnp.pad(prefix_sum(degrees), (1, 0))
    # Treating each entry as a row of one item gives its scale in the form that `mass` expects.
    entry_scales = weights.with_values(weights.values[:, None]).row_max()
    row_max = jax.ops.segment_max(entry_scales, rows, row_count, indices_are_sorted=True)
    masses = jnp.where(rows < row_count, weights.mass(gather_clipped(row_max, rows)), 0)
    has_entries = degrees > 0
    sums = _pairwise_run_sums(masses, rows, row_count)
    totals = jnp.where(has_entries, gather_clipped(sums, starts[:-1]), 0)
    # Entries may repeat a row and successor. The first of them takes the mass of all, so that
    # `sparse_log_probs` needs to find only that one.
    differs = (jnp.diff(rows) != 0) | (jnp.diff(successors) != 0)
    is_new = jnp.pad(differs, (1, 0), constant_values=True)
    edge_numbers = prefix_sum(is_new.astype(np.int32)) - 1
    masses = jnp.where(is_new, _pairwise_run_sums(masses, edge_numbers, len(edge_numbers)), 0)
    total, degree = gather_clipped(totals, rows), gather_clipped(degrees, rows)
    keep, copies = split_shares(*lax.stop_gradient((masses, total)), degree)
    # The stored shares are the values that filled the pool, with the derivatives of `2 * d * p`.
    formula = 2 * degree * masses / jnp.where(is_valid_total(total), total, 1)
    shares = with_derivatives_of(formula, keep + copies)
    pool, ends = fill_pool(copies)
    pool_starts = gather_clipped(jnp.pad(ends, (1, 0)), starts)
    alias_pool = SparseAliasPool(
        starts, pool_starts, shares, successors, gather_clipped(successors, pool)
    )
    return alias_pool, report_worst(weights.faults(row_max, totals).reshape(row_shape))


def find_sinks(alias_pool: SparseAliasPool, edges: Edges, shape: tuple[int, ...]) -> Array:
    """Return whether each row leads only to its own state. A bad row is not a sink."""
    is_exit = (alias_pool.shares > 0) & (alias_pool.targets != edges.rows // math.prod(shape[1:-1]))
    exits_before = jnp.pad(prefix_sum(is_exit.astype(np.int32)), (1, 0))
    has_no_exit = jnp.diff(gather_clipped(exits_before, alias_pool.starts)) == 0
    is_valid = jnp.diff(alias_pool.pool_starts) > 0
    return has_no_exit & is_valid


def _pairwise_run_sums(masses: Array, runs: Array, run_count: int) -> Array:
    """Sum the masses over each run of equal numbers in `runs`, which is sorted.

    The result has the shape of `masses`. It holds a run's sum at the run's first position, and
    other positions should not be read. The sums are pairwise, because adding a long run one by one
    in float32 loses its tail. In each round, every position adds the partial sum that lies `stride`
    further on in the same run, and the stride doubles.
    """
    positions = lax.iota(np.int32, masses.size)

    def add_partners(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sums, stride, _ = carry
        has_partner = (stride < masses.size - positions) & (
            gather_clipped(runs, positions + stride) == runs
        )
        sums += jnp.where(has_partner, gather_clipped(sums, positions + stride), 0)
        return sums, 2 * stride, has_partner.any()

    def found_partners(carry: tuple[Array, Array, Array]) -> Array:
        return carry[2]

    start = lax.stop_gradient(masses), jnp.int32(1), jnp.bool_(True)
    start = tree_varying_like(start, runs)
    sums, _, _ = lax.while_loop(found_partners, add_partners, start)
    # A `while_loop` has no reverse-mode derivative, so an ordinary sum supplies the derivatives.
    ordinary = jax.ops.segment_sum(masses, runs, indices_are_sorted=True, num_segments=run_count)
    return with_derivatives_of(gather_clipped(ordinary, runs), sums)


def sparse_log_probs(alias_pool: SparseAliasPool, rows: Array, successors: Array) -> Array:
    """Return the log-probability that each row gives its successor, or NaN for a bad row.

    A binary search finds the row's first entry for the successor. Its probability is its share
    divided by the row's number of slots.
    """
    start = gather_clipped(alias_pool.starts, rows)
    end = gather_clipped(alias_pool.starts, rows + 1)

    def bisect(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        is_before = (gather_clipped(alias_pool.targets, middle) < successors) & (low < high)
        return jnp.where(is_before, middle + 1, low), jnp.where(is_before, high, middle)

    bounds = tree_varying_like((start, end), alias_pool, successors)
    entry, _ = lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), bisect, bounds)
    share = gather_clipped(alias_pool.shares, entry)
    is_stored = (entry < end) & (gather_clipped(alias_pool.targets, entry) == successors)
    is_possible = is_stored & (share > 0)
    log_probs = jnp.log(jnp.where(is_possible, share, 1) / jnp.maximum(2 * (end - start), 1))
    pool_start = gather_clipped(alias_pool.pool_starts, rows)
    is_bad = pool_start == gather_clipped(alias_pool.pool_starts, rows + 1)
    return jnp.where(is_bad, np.nan, jnp.where(is_possible, log_probs, -np.inf))


def locate_sparse_fault(edges: Edges, row_shape: tuple[int, ...], fault: Fault) -> str:
    """Return the part of an error message that names the first empty row or bad entry."""
    rows, row_count = np.asarray(edges.rows), math.prod(row_shape)
    if fault == Fault.ZERO_WEIGHTS:
        one_entry_per_row = edges.weights.with_values(np.asarray(edges.weights.values)[:, None])
        drawable = one_entry_per_row.count_drawable()
        counts = np.bincount(rows, drawable, row_count)[:row_count]
        return describe_index("in row", first_true_index(counts.reshape(row_shape) == 0))
    (edge,) = first_true_index(edges.weights.fault_mask(fault) & (rows < row_count))
    place = *np.unravel_index(rows[edge], row_shape), edges.successors[edge]
    return describe_index("at index", tuple(map(int, place)))
