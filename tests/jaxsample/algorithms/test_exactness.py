"""Exactness, from the probabilities that the trees and tables imply."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxsample as js
from jaxsample._src.algorithms.alias_pool import build_pool
from jaxsample._src.algorithms.folded_descent import fold_rows
from jaxsample._src.algorithms.tree_descent import build_tree, choose_child
from jaxsample._src.backend.tuning import MIN_ITEMS_TO_SKIP_ROW_MAX
from jaxsample._src.inputs.weights_and_logits import read_weights
from tests.support import oracles

rng = np.random.default_rng(0)
N = 100_003


def f32(values):
    return np.asarray(values, np.float32)


CASES = {
    "one item": {"weights": f32([7])},
    "flat": {"weights": np.full(N, 0.1, np.float32)},
    "nearly flat": {"weights": f32(1 + 1e-6 * rng.random(N))},
    "half zero": {"weights": f32(rng.random(N) * (rng.random(N) < 0.5))},
    "zipf": {"weights": 1 / np.arange(1, N + 1) ** 3},
    "heavy head": {"weights": f32(np.r_[0.99, np.full(N - 1, 1e-8)])},
    "sixty decades": {"weights": f32(10 ** rng.uniform(-30, 30, N))},
    "one-hot float16": {"weights": np.eye(1, N, 77_777, np.float16)[0]},
    "huge": {"weights": f32([3e38] * 3)},
    "subnormal": {"weights": f32([1e-40, 1e-40, 2e-40])},
    "partly subnormal": {"weights": jnp.asarray(f32([1e-37, 1e-39, 1e-45]))},
    "subnormal float16": {"weights": np.float16([6e-8, 1e-5, 1e-3])},
    "subnormal bfloat16": {"weights": np.array([1e-39, 3e-39, 2e-38], jnp.bfloat16)},
    "tiny float64": {"weights": np.array([1e-60, 3e-60, 0])},
    "subnormal float64": {"weights": np.array([5e-324, 1e-323, 1e-320])},
    "huge float64": {"weights": np.array([1e308, 1.7e308, 1e300])},
    "int64": {"weights": np.array([2**62, 2**40 + 7, 1])},
    "deep tail": {"logits": f32(np.r_[0, np.full(N - 1, -20)])},
    "spread logits": {"logits": f32(rng.normal(3, 10, N))},
    "bfloat16 logits": {"logits": jnp.asarray(rng.normal(size=N), jnp.bfloat16)},
    "masked logits": {"logits": f32([-np.inf, 3e38, -3e38, 3e38])},
    "offset float64 logits": {"logits": 1e12 + np.arange(3.0)},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep
def test_tree(case):
    tree = build_tree(read_weights(**CASES[case]))
    oracles.assert_exact(oracles.tree_probabilities(tree), oracles.normalise(**CASES[case]))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep
def test_folds(case):
    folded = jax.jit(fold_rows)(read_weights(**CASES[case]))
    oracles.assert_exact(oracles.fold_probabilities(folded), oracles.normalise(**CASES[case]))


@pytest.mark.parametrize("scale", [1, 1e-44, 1e-38, 2.0**-53, 2.0**-49, 2.0**45, 1e38])
@pytest.mark.sweep
def test_folds_that_may_skip_the_row_maximum(scale):
    weights = f32(scale * 3 * np.random.default_rng(0).random(MIN_ITEMS_TO_SKIP_ROW_MAX + 5) ** 9)
    folded = jax.jit(fold_rows)(read_weights(weights))
    oracles.assert_exact(oracles.fold_probabilities(folded), oracles.normalise(weights))


def table_probabilities(table):
    keep, pool, pool_size = table._urn
    return oracles.urn_probabilities(keep, np.asarray(pool)[: int(pool_size)])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep
def test_table(case):
    table = js.AliasTable.build(**CASES[case])
    oracles.assert_exact(table_probabilities(table), oracles.normalise(**CASES[case]))


@pytest.mark.parametrize("case", ["nearly flat", "zipf", "heavy head", "sixty decades"])
def test_an_alias_pool_over_blocks(case):
    tree = build_tree(read_weights(**CASES[case])).pruned_below(2)
    keep, pool, pool_size = build_pool(tree)
    true = np.bincount(np.arange(N) // 64, oracles.normalise(**CASES[case]), len(keep))
    oracles.assert_exact(oracles.urn_probabilities(keep, np.asarray(pool)[: int(pool_size)]), true)


def test_table_of_more_items_than_float32_can_count():
    weights = np.ones(2**24 + 1, np.float32)
    table = js.AliasTable.build(weights=weights)
    oracles.assert_exact(table_probabilities(table), oracles.normalise(weights))


@pytest.mark.parametrize("case", ["subnormal float64", "huge float64", "offset float64 logits"])
def test_traced_float64_with_x64_on(case):
    with jax.enable_x64():
        table = jax.jit(js.AliasTable.build)(**CASES[case])
    oracles.assert_exact(table_probabilities(table), oracles.normalise(**CASES[case]))


def test_the_oracle_rejects_a_float32_prefix_sum():
    weights = CASES["heavy head"]["weights"]
    with pytest.raises(AssertionError):
        oracles.assert_exact(np.diff(np.cumsum(weights), prepend=0), oracles.normalise(weights))


def test_sparse_rows_of_any_length_and_scale():
    rows = [CASES[name]["weights"] for name in ("flat", "heavy head", "tiny float64", "huge")]
    rows = [np.pad(row.astype(np.float64), (0, N - len(row))) for row in rows]
    alias_pool = jax.device_get(js.MarkovChain.from_sparse(scipy.sparse.csr_array(rows))._rows)
    for number, row in enumerate(rows):
        slots, pool = (
            slice(*ends[number : number + 2])
            for ends in (alias_pool.starts, alias_pool.pool_starts)
        )
        implied = oracles.urn_probabilities(
            alias_pool.shares[slots] % 1, alias_pool.pool[pool], alias_pool.targets[slots], N
        )
        oracles.assert_exact(implied, oracles.normalise(row))


def test_the_alias_pool_gives_a_light_item_its_share_of_words():
    weights = f32([1e-11, 1, 0])
    alias_pool = js.AliasTable.build(weights=weights)._urn
    first, share = oracles.share_of_words(
        lambda high, low: alias_pool.draw((high, low, high, low)), ()
    )
    assert first == 0
    np.testing.assert_allclose(share, oracles.normalise(weights)[0], rtol=1e-6)


@pytest.mark.parametrize("size", [2, 5, 8])
@pytest.mark.sweep
def test_edge_words_never_reach_a_zero_weight(size):
    edges = np.array(np.meshgrid(*[[0, 2**32 - 1]] * 4), np.uint32).reshape(4, 16, 1)
    patterns = f32(np.arange(1, 2**size)[:, None] >> np.arange(size) & 1)
    rows = np.arange(len(patterns), dtype=np.int32)
    words = tuple(jnp.broadcast_to(edges, (4, 16, len(rows))))
    assert patterns[rows, choose_child(list(patterns.T), words)].all()
    assert patterns[rows, js.AliasTable.build(weights=patterns)._urn.draw(words, (rows,))].all()
