import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._src.algorithms.rejection import reject_repeats
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.philox import seed_of
from tests.support.oracles import ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform

KEY = jax.random.key(0)


def distinct(weights, k, count=40_000):
    draw = jax.vmap(lambda key: js.choice(key, len(weights), k, False, weights))
    return np.asarray(draw(jax.random.split(KEY, count)))


def test_uniform_integers_below_a_large_bound():
    assert_uniform(js.choice(KEY, 3 * 2**29, 100_000) // 2**27, 12)


def test_weighted_with_replacement():
    assert_follows(js.choice(KEY, 4, 50_000, p=[1, 0, 2, 5]), [1, 0, 2, 5])


@pytest.mark.parametrize("k", [1, 2, 4])
def test_order_is_that_of_successive_draws(k):
    weights = np.array([1, 0, 2, 3, 6])
    assert_follows(sequence_codes(distinct(weights, k), 5), ordered_probabilities(weights, k))


def test_gumbel_top_k_by_blocks_keeps_the_order_within_and_between_them():
    places, weights = [3, 4, 60, 400, 1002], np.zeros(1003)
    weights[places] = [1, 4, 2, 3, 2]
    draws = distinct(weights, 3)
    assert np.isin(draws, places).all()
    codes = sequence_codes(np.searchsorted(places, draws), 5)
    assert_follows(codes, ordered_probabilities(weights[places], 3))


@pytest.mark.parametrize(
    "weights",
    [np.float32([1e-40, 3e38, 3e-40, 0, 2e-40]), np.array([1e-300, 1e300, 3e-300, 0, 2e-300])],
)
def test_light_items_keep_their_ratios_once_the_heavy_one_is_gone(weights):
    draws = distinct(weights, 3)
    assert (draws[:, 0] == 1).all()
    assert_follows(sequence_codes(draws[:, 1:], 5), ordered_probabilities([1, 0, 3, 0, 2], 2))


@pytest.mark.parametrize(
    ("k", "period"),
    [(1000, 4), (100_003, 4), (20_000, 4), (14_000, 8), (20_000, 16)],
    ids=["top-k by blocks", "top-k", "one round of draws", "several rounds", "most of the items"],
)
@pytest.mark.long
def test_large_draws_follow_the_weights_at_every_stage(k, period):
    size = 2 * 100_003
    weights = np.float32([0, 1, 0, 3] + [0] * 12)[np.arange(size) % period]
    draws = distinct(weights, k, 20)
    assert all(len(np.unique(row)) == k for row in draws)
    assert weights[draws].all()
    # Each draw is heavy with a known chance, given those before it.
    heavy = draws % period == 3
    heavy_left = (weights == 3).sum() - (heavy.cumsum(1) - heavy)
    light_left = (weights > 0).sum() - np.arange(k) - heavy_left
    chance = 3 * heavy_left / (3 * heavy_left + light_left)
    for stage in np.array_split(np.arange(k * 3 // 4), 2):
        assert_follows(heavy[:, stage], [1 - chance[:, stage].mean(), chance[:, stage].mean()])


@pytest.mark.parametrize("gap", [1, 9], ids=["a few rounds", "many rounds"])
@pytest.mark.sweep
def test_the_order_holds_across_rounds_of_rejection(gap):
    # Groups of three, each far lighter than the last, and then a floor of very light items.
    groups, size, k = 12, 2**14, 2**12
    logits = np.full(size, -gap * groups - 12, np.float32)
    logits[: 3 * groups] = np.repeat(-gap * np.arange(groups), 3) + np.tile([0, 1, 2], groups)
    row = read_weights(np.exp(logits + 80))
    draw = jax.vmap(lambda key: reject_repeats(seed_of(key), np.uint32(0), row, k)[0])
    draws = np.asarray(jax.jit(draw)(jax.random.split(KEY, 300)))
    assert all(len(np.unique(row)) == k for row in draws)
    places = np.argsort(draws, axis=1)[:, : 3 * groups].reshape(-1, 3)
    orders = sequence_codes(np.argsort(places, axis=1), 3)
    assert_follows(orders, ordered_probabilities(np.exp([0, 1, 2]), 3))
    assert_uniform(draws[:, -100:] % 4, 4)


@pytest.mark.long
def test_a_large_draw_may_take_every_drawable_item():
    # The first item is drawn more often in one batch than a byte can count.
    weights = np.zeros(2**14 + 11, np.float32)
    weights[: 4 * 4097 : 4] = np.arange(1, 4098) ** -2.0
    draws = distinct(weights, 4097, 5)
    assert (np.sort(draws) == np.flatnonzero(weights)).all()
    with pytest.raises(ValueError, match="4097 are drawable"):
        js.choice(KEY, len(weights), 4098, False, weights)


@pytest.mark.long
def test_each_row_of_a_large_draw_takes_its_own_number_of_rounds():
    flat = np.ones(2**14, np.float32)
    steep, bad = np.float32(np.arange(1, 2**14 + 1) ** -3.0), np.r_[flat[1:], np.float32(-1)]
    rows, keys = jnp.array([flat, steep, bad, flat * (steep > 1e-9)]), jax.random.split(KEY, 4)

    def draw(key, row, check=False):
        return js.choice(key, 2**14, 2**12, False, row, check=check)

    draws = jax.vmap(draw)(keys, rows)
    np.testing.assert_array_equal(draws, list(map(draw, keys, rows)))
    assert [len(np.unique(row[row < 2**14])) for row in np.asarray(draws)] == [2**12, 2**12, 0, 999]
    for row, text in (rows[2], "negative at index 16383"), (rows[3], "999 are drawable"):
        with pytest.raises(ValueError, match=text):
            draw(KEY, row, True)


@pytest.mark.long
def test_huge_integer_weights_that_dominate_are_drawn_first():
    with jax.enable_x64():
        weights = jnp.ones(2**14, np.int64).at[:8].set(2**62)
        assert sorted(js.choice(KEY, 2**14, 2**12, False, weights)[:8].tolist()) == list(range(8))


def test_no_distinct_draws_from_several_blocks():
    assert js.choice(KEY, 83, 0, False, np.ones(83)).shape == (0,)


@pytest.mark.parametrize("k", [9, 9000, 40_000])
@pytest.mark.long
def test_x64_changes_no_large_draw(k):
    def draws():
        weights = np.arange(1, 40_001, dtype=np.float32)
        return js.choice(KEY, 40_000, k, False, weights), js.resample(KEY, k, weights=weights)

    expected = draws()
    with jax.enable_x64():
        np.testing.assert_array_equal(draws(), expected, strict=True)


def test_unweighted_draws_cost_nothing_for_the_items_left():
    draw = jax.jit(lambda key: js.choice(key, 2**31 - 1, 10, replace=False))
    assert draw.lower(KEY).compile().memory_analysis().temp_size_in_bytes < 10_000
    assert len(set(draw(KEY).tolist())) == 10


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("p", [None, np.arange(1.0, 8)])
@pytest.mark.sweep
def test_arrays_and_axes_are_as_in_jax(replace, p):
    items = np.arange(42).reshape(2, 7, 3)
    indices = js.choice(KEY, 7, (2, 3), replace, p)
    drawn = js.choice(KEY, items, (2, 3), replace, p, axis=-2)
    assert drawn.shape == jax.random.choice(KEY, items, (2, 3), replace, axis=-2).shape
    np.testing.assert_array_equal(drawn, items[:, indices])
    assert js.choice(KEY, 7, 0, replace, p).shape == (0,)
    assert js.choice(KEY, np.int64(7), (), replace, p).shape == ()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((0, 1), "empty"),
        ((3, 4, False), "4 of 3"),
        ((3, 1, True, [1, 1]), "p must have shape"),
        ((2**31, 1), "a must be between"),
        (([2**32 + 7], 1), "too large"),
        (([0.5, 1.7e9 + 1], 1), "too large"),
    ],
)
def test_bad_arguments(arguments, text):
    with pytest.raises(ValueError, match=text):
        js.choice(KEY, *arguments)
