import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._src.backend.sorting import argsort_descending, argsort_keys
from jaxsample._src.backend.top_k import top_k


@pytest.mark.parametrize(("size", "k"), [(50, 7), (3000, 2000), (70_001, 9000), (70_001, 70_001)])
def test_top_k_agrees_with_a_sort(size, k):
    rng = np.random.default_rng(0)
    smooth = rng.normal(size=size)
    for scores in smooth, np.sort(smooth), smooth.round() + 0.5, np.where(smooth > 2, 1, -np.inf):
        scores = scores.astype(np.float32)
        expected = np.argsort(-scores, stable=True)[:k]
        np.testing.assert_array_equal(top_k(jnp.asarray(scores), k), expected)


@pytest.mark.parametrize(("size", "k"), [(2, 2), (37, 5), (100, 5)])
def test_top_k_of_many_short_rows_keeps_ties_in_order(size, k):
    scores = np.random.default_rng(0).choice(np.float32([-np.inf, -1, 0, 2, 9]), (3, 67, size))
    best = jax.vmap(jax.vmap(lambda row: top_k(row, k)))(scores)
    np.testing.assert_array_equal(best, np.argsort(-scores, stable=True)[..., :k])


@pytest.mark.parametrize("shape", [(3, 47, 257), (2, 1, 2**15), (0, 2, 300)])
def test_rows_that_are_sorted_together_stay_apart(shape):
    coarse, fine = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    coarse = coarse.round() + 0.5
    order = jax.vmap(jax.vmap(argsort_descending))(coarse, fine)
    np.testing.assert_array_equal(order, np.lexsort((-fine, -coarse)))


def test_the_largest_key_sorts_before_the_padding():
    keys = np.random.default_rng(0).choice(np.uint32([0, 7, 2**32 - 1]), (1, 301))
    np.testing.assert_array_equal(jax.jit(argsort_keys)(keys), np.argsort(keys[0], stable=True))


@pytest.mark.parametrize("size", [50, 3000, 40_000])
@pytest.mark.sweep
def test_later_scores_break_ties(size):
    coarse, fine = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    coarse = (coarse * 20).round() + 0.5
    order = argsort_descending(coarse, fine)
    np.testing.assert_array_equal(order, np.lexsort((-fine, -coarse)))
    for k in 1, size // 20:
        np.testing.assert_array_equal(top_k(coarse, k, fine), order[:k])


@pytest.mark.parametrize("k", [9, 700, 2**14 + 1])
@pytest.mark.sweep
def test_a_tie_for_the_last_place_goes_to_the_breaker_and_then_the_lower_index(k):
    rng = np.random.default_rng(0)
    coarse = rng.choice(np.float32([1, -1e9, -np.inf]), 60_000, p=[1e-4, 0.01, 0.9899])
    fine = np.float32(rng.integers(3, size=60_000) + 1)
    np.testing.assert_array_equal(top_k(coarse, k, fine), np.lexsort((-fine, -coarse))[:k])
