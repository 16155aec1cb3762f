"""Urns for rows of uneven length, in memory proportional to their entries."""

import math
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
from jaxsample._src.backend.export import exportable
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped, in_range
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.prefix_sums import prefix_sum
from jaxsample._src.checks.faults import Fault, Report, describe_place, first_place, report_worst
from jaxsample._src.inputs.weights import read_ragged
from jaxsample._src.numerics.derivatives import with_derivatives_of
from jaxsample._src.numerics.philox import Words
from jaxsample._src.numerics.weights import Weights, is_valid_total


class Edges(NamedTuple):
    """The entries of a matrix, sorted by row and target. Padding has a row past the last."""

    rows: Any
    targets: Any
    weights: Weights


@exportable
class SparseAliasPool(NamedTuple):
    starts: Array  # [rows + 1], into shares and targets
    pool_starts: Array  # [rows + 1], into pool
    shares: Array  # of its row's slots that each entry is owed; differentiable
    targets: Array
    pool: Array

    def draw(self, words: Words, row: tuple[Array]) -> Array:
        start, pool_start = (
            gather_clipped(self.starts, *row),
            gather_clipped(self.pool_starts, *row),
        )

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
    """The entries of a SciPy sparse array or matrix, or of a JAX `BCOO` or `BCSR`."""
    shape = matrix.shape
    if math.prod(shape[:-1]) >= MAX_ITEMS or shape[-1] > MAX_ITEMS:
        raise ValueError(f"a sparse matrix must have under {MAX_ITEMS} rows and columns")
    xp: Any = np  # NumPy sorts far quicker than XLA's CPU backend
    if hasattr(matrix, "tocoo"):
        _require_entries(matrix.nnz, 0)
        entries = matrix.tocoo()
        coordinates, values = entries.coords, entries.data
    else:
        _require_entries(matrix.data.size, 0)
        entries = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
        if entries.n_batch or entries.n_dense:
            entries = entries.update_layout(n_batch=0, n_dense=0)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in (entries.data, entries.indices)):
            xp = jnp
        coordinates, values = xp.asarray(entries.indices).T, xp.asarray(entries.data)
    with default_promotion():
        rows, targets = _flatten(xp, coordinates, shape)
        if empty_rows_stay:
            rows, targets, values = _with_self_loops(xp, rows, targets, values, shape)
    _require_entries(len(values), 1)
    order: Any
    if xp is np:
        order = np.argsort(rows.astype(np.int64) << 32 | targets.view(np.uint32), stable=True)
    else:
        order = jnp.lexsort((targets, rows))
    rows, row_count = rows[order], math.prod(shape[:-1])
    return Edges(rows, targets[order], read_ragged(values[order], rows, row_count + 1))


def _require_entries(count: int, fewest: int) -> None:
    if not fewest <= count <= MAX_POOL_ITEMS:
        raise ValueError(f"a sparse matrix needs 1 to {MAX_POOL_ITEMS} entries, got {count}")


def _flatten(xp: Any, coordinates: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Each entry's flat row, and its target."""
    rows: Any = 0
    real: Any = True
    for axis, size in enumerate(shape):
        part = coordinates[axis].astype(np.int32)
        real &= in_range(part, size)
        rows = rows * size + part if axis < len(shape) - 1 else rows
    return xp.where(real, rows, np.int32(math.prod(shape[:-1]))), part


def _with_self_loops(
    xp: Any, rows: Any, targets: Any, values: Any, shape: tuple[int, ...]
) -> tuple[Any, Any, Any]:
    """The entries, and an edge from each empty row to its own state."""
    row_count = math.prod(shape[:-1])
    loops: Any
    if xp is np:
        is_empty = np.bincount(rows[values != 0], minlength=row_count + 1)[:row_count] == 0
        loops = np.flatnonzero(is_empty).astype(np.int32)
    else:  # shapes are fixed, so every other row gets padding
        is_used = Weights(values).split()[0] != 0  # unlike a comparison, this sees subnormals
        is_empty = jax.ops.segment_sum(is_used.astype(np.int32), rows, row_count) == 0
        # An empty row's stored zeros become constants, so that they get no gradient.
        values = jnp.where(gather_clipped(is_empty, rows), jnp.zeros_like(values), values)
        loops = jnp.where(is_empty, lax.iota(np.int32, row_count), row_count)
    added = loops, loops // math.prod(shape[1:-1]), xp.ones(len(loops), values.dtype)
    return jax.tree.map(lambda *parts: xp.concatenate(parts), (rows, targets, values), added)


def build_sparse_pool(edges: Edges, row_shape: tuple[int, ...]) -> tuple[SparseAliasPool, Report]:
    (rows, targets, weights), row_count = edges, math.prod(row_shape)
    degrees = jax.ops.segment_sum(jnp.ones_like(rows), rows, row_count, indices_are_sorted=True)
    starts = jnp.pad(prefix_sum(degrees), (1, 0))
    each = weights.with_values(weights.values[:, None]).row_max()
    peaks = jax.ops.segment_max(each, rows, row_count, indices_are_sorted=True)
    masses = jnp.where(rows < row_count, weights.mass(gather_clipped(peaks, rows)), 0)
    totals = jnp.where(
        degrees > 0, gather_clipped(_run_sums(masses, rows, row_count), starts[:-1]), 0
    )
    # The first of an entry's repeats gets the mass of all, so that a look-up need find only it.
    is_new = jnp.pad((jnp.diff(rows) != 0) | (jnp.diff(targets) != 0), (1, 0), constant_values=True)
    repeats = prefix_sum(is_new.astype(np.int32)) - 1
    masses = jnp.where(is_new, _run_sums(masses, repeats, len(repeats)), 0)
    total, degree = gather_clipped(totals, rows), gather_clipped(degrees, rows)
    keep, copies = split_shares(*lax.stop_gradient((masses, total)), degree)
    formula = 2 * degree * masses / jnp.where(is_valid_total(total), total, 1)
    shares = with_derivatives_of(formula, keep + copies)
    pool, ends = fill_pool(copies)
    pool_starts = gather_clipped(jnp.pad(ends, (1, 0)), starts)
    alias_pool = SparseAliasPool(
        starts, pool_starts, shares, targets, gather_clipped(targets, pool)
    )
    return alias_pool, report_worst(weights.faults(peaks, totals).reshape(row_shape))


def find_sinks(alias_pool: SparseAliasPool, edges: Edges, shape: tuple[int, ...]) -> Array:
    """For each row, whether it leads only to its own state."""
    is_exit = (alias_pool.shares > 0) & (alias_pool.targets != edges.rows // math.prod(shape[1:-1]))
    exits_before = jnp.pad(prefix_sum(is_exit.astype(np.int32)), (1, 0))
    return (jnp.diff(gather_clipped(exits_before, alias_pool.starts)) == 0) & (
        jnp.diff(alias_pool.pool_starts) > 0
    )


def _run_sums(masses: Array, runs: Array, run_count: int) -> Array:
    """At the first item of each run of equal numbers in `runs`, the run's sum.

    The sums are pairwise, because adding a long run one by one in float32 loses its tail.
    """
    places = lax.iota(np.int32, masses.size)

    def add_partners(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sums, reach, _ = state
        has_partner = (reach < masses.size - places) & (
            gather_clipped(runs, places + reach) == runs
        )
        sums += jnp.where(has_partner, gather_clipped(sums, places + reach), 0)
        return sums, 2 * reach, has_partner.any()

    first = lax.stop_gradient(masses), jnp.int32(1), jnp.bool_(True)
    first = tree_varying_like(first, runs)
    sums, _, _ = lax.while_loop(lambda state: state[2], add_partners, first)
    plain = jax.ops.segment_sum(masses, runs, indices_are_sorted=True, num_segments=run_count)
    return with_derivatives_of(gather_clipped(plain, runs), sums)


def sparse_log_probs(alias_pool: SparseAliasPool, rows: Array, targets: Array) -> Array:
    """The log-probabilities of these steps, by a binary search within each row."""
    start, end = (
        gather_clipped(alias_pool.starts, rows),
        gather_clipped(alias_pool.starts, rows + 1),
    )

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        is_before = (gather_clipped(alias_pool.targets, middle) < targets) & (low < high)
        return jnp.where(is_before, middle + 1, low), jnp.where(is_before, high, middle)

    bounds = tree_varying_like((start, end), alias_pool, targets)
    low, _ = lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), halve, bounds)
    share = gather_clipped(alias_pool.shares, low)
    is_possible = (low < end) & (gather_clipped(alias_pool.targets, low) == targets) & (share > 0)
    found = jnp.log(jnp.where(is_possible, share, 1) / jnp.maximum(2 * (end - start), 1))
    is_bad = gather_clipped(alias_pool.pool_starts, rows) == gather_clipped(
        alias_pool.pool_starts, rows + 1
    )
    return jnp.where(is_bad, np.nan, jnp.where(is_possible, found, -np.inf))


def locate_sparse_fault(edges: Edges, row_shape: tuple[int, ...], fault: Fault) -> str:
    rows, row_count = np.asarray(edges.rows), math.prod(row_shape)
    if fault == Fault.ZERO_WEIGHTS:
        drawable = edges.weights.with_values(
            np.asarray(edges.weights.values)[:, None]
        ).count_drawable()
        counts = np.bincount(rows, drawable, row_count)[:row_count]
        return describe_place("in row", first_place(counts.reshape(row_shape) == 0))
    (edge,) = first_place(edges.weights.matches(fault) & (rows < row_count))
    place = *np.unravel_index(rows[edge], row_shape), edges.targets[edge]
    return describe_place("at index", tuple(map(int, place)))
