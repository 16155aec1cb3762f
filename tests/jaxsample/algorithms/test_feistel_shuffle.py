import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsample as js
from jaxsample._src.algorithms.feistel_shuffle import shuffle
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import seed_of
from tests.support.oracles import ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform

KEY = jax.random.key(0)


def over_keys(function, count):
    # Consecutive seeds are the most alike that users can give.
    return np.asarray(jax.vmap(function)(jax.vmap(jax.random.key)(np.arange(count))))


@jax.jit
def traced_size_shuffle(key, size, positions):
    return shuffle(seed_of(key), uint64.from_word(size), uint64.from_word(positions)).low


@given(st.integers(1, 5000), st.integers(0, 2**31 - 1))
def test_every_size_is_a_bijection(size, seed):
    order = traced_size_shuffle(jax.random.key(seed), size, np.arange(5000) % size)
    np.testing.assert_array_equal(np.sort(np.asarray(order)[:size]), np.arange(size))


@pytest.mark.parametrize("size", [0, 1, 2, 64, 65, 4097, 65_537, 2**18, 2**18 + 1, 2**20 - 1])
@pytest.mark.sweep
def test_sizes_at_the_edges(size):
    order = np.asarray(js.permutation(KEY, size))
    np.testing.assert_array_equal(np.sort(order), np.arange(size))
    positions = np.arange(size)[:: -(size // 50 + 1)]
    np.testing.assert_array_equal(js.permuted(KEY, size, positions), order[positions])
    np.testing.assert_array_equal(traced_size_shuffle(KEY, size, positions), order[positions])


@pytest.mark.parametrize("size", [2, 3, 6])
def test_all_orders_of_a_few_items_are_equally_likely(size):
    orders = over_keys(lambda key: js.permutation(key, size), 200 * math.factorial(6))
    assert_follows(sequence_codes(orders, size), ordered_probabilities(np.ones(size), size))


@pytest.mark.parametrize("size", [64, 65, 129])
@pytest.mark.sweep
def test_pairs_of_positions_are_jointly_uniform(size):
    pairs = np.array([[0, 1], [0, 8], [0, 16], [size - 2, size - 1]])
    drawn = over_keys(lambda key: js.permuted(key, size, pairs), 2_000_000)
    for pair in drawn.swapaxes(0, 1):
        assert_follows(sequence_codes(pair, size), 1 - np.eye(size))


@pytest.mark.parametrize("size", [2**13 + 1, 2**18 + 1, 2**31 - 1])
def test_neighbours_in_the_grid_part_ways(size):
    def cells(count):
        return np.diff(-(-np.arange(count + 1) * size // count))

    width = 1 << size.bit_length() // 2
    positions = np.array([0, 1, width, size - 1])
    drawn = over_keys(lambda key: js.permuted(key, size, positions), 500_000).astype(np.int64)
    assert_follows(drawn[:, 3] * 500 // size, cells(500))
    for other in 1, 2:
        gaps = (drawn[:, other] - drawn[:, 0]) % size - 1
        assert_uniform(gaps % 256, 256)
        assert_follows(
            drawn[:, other] * 30 // size * 30 + drawn[:, 0] * 30 // size,
            np.outer(cells(30), cells(30)),
        )


@pytest.mark.parametrize("size", [2**18 + 1, 2**20])
def test_one_long_order_has_no_pattern(size):
    order = np.asarray(js.permutation(KEY, size), np.int64)
    width = 1 << size.bit_length() // 2
    for lag in 1, 2, width, width + 1:
        gaps = (order[lag:] - order[:-lag]) % size
        assert_uniform(gaps % 128, 128)
        assert_uniform(gaps * 128 // size, 128)


@pytest.mark.parametrize("size", [7, 65, 81, 256])
def test_odd_and_even_orders_are_equally_likely(size):
    orders = over_keys(lambda key: js.permutation(key, size), 4000)
    inversions = sum((orders[:, :i] > orders[:, i : i + 1]).sum(1) for i in range(size))
    assert_uniform(inversions % 2, 2)


def test_an_array_is_shuffled_along_its_axis():
    items = np.arange(24).reshape(2, 12)
    np.testing.assert_array_equal(js.permutation(KEY, items, 1), items[:, js.permutation(KEY, 12)])


def test_no_sort():
    assert "sort" not in str(jax.make_jaxpr(lambda key: js.permutation(key, 10**6))(KEY))


def test_bad_positions():
    with pytest.raises(ValueError, match="out of range: got 10 at position 1"):
        js.permuted(KEY, 10, [0, 10])
    with pytest.raises(TypeError, match="integers"):
        js.permuted(KEY, 10, [0.5])
    assert js.permuted(KEY, 10, -1, check=False) == np.iinfo(np.int32).max
