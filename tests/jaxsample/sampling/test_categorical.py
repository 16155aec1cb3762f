import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._src.algorithms.alias_pool import pool_and_descent
from jaxsample._src.algorithms.folded_descent import draw_by_folding
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend import device_schedules
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.philox import seed_of
from tests.support.oracles import normalise
from tests.support.stats import assert_follows, assert_uniform

KEY = jax.random.key(0)


def one_per_key(count, **rows):
    return jax.vmap(lambda key: js.categorical(key, **rows))(jax.random.split(KEY, count))


METHODS = {
    "many draws": lambda count, **rows: js.categorical(KEY, **rows, sample_shape=count),
    "one draw a key": one_per_key,
    "table": lambda count, **rows: js.AliasTable.build(**rows).sample(KEY, count),
}
each_method = pytest.mark.parametrize("draw", METHODS.values(), ids=METHODS)


@each_method
@pytest.mark.parametrize("size", [2, 9, 67, 1000])
@pytest.mark.sweep
def test_frequencies(draw, size):
    weights = np.random.default_rng(size).random(size) * (np.arange(size) % 3 != 2)
    assert_follows(draw(200_001, weights=weights), weights)


@each_method
def test_rows_are_drawn_independently(draw):
    logits = np.random.default_rng(0).normal(size=(2, 11))
    draws = np.asarray(draw(200_000, logits=logits))
    assert_follows(draws[:, 0] * 11 + draws[:, 1], np.outer(*normalise(logits=logits)))


@pytest.mark.parametrize("height", range(4))
def test_an_alias_pool_works_at_any_height_of_the_tree(height):
    rng = np.random.default_rng(0)
    weights = np.float32(rng.random((2, 131)) * (rng.random((2, 131)) < 0.7))
    tree, numbers = build_tree(read_weights(weights)), np.arange(200_000, dtype=np.uint32)
    draws = jax.jit(lambda tree, *address: pool_and_descent(tree, height)(*address))(
        tree, seed_of(KEY), (numbers, np.uint32(0)), (numbers % 2,)
    )
    for row in 0, 1:
        assert_follows(draws[row::2], weights[row])


def test_one_draw_from_each_of_many_rows():
    weights = np.arange(13, dtype=np.float32)
    assert_follows(js.categorical(KEY, weights=np.tile(weights, (50_001, 1))), weights)


@each_method
def test_a_light_tail_behind_a_heavy_head(draw):
    weights = np.r_[0.99, np.full(10**6, 1e-8)].astype(np.float32)
    draws = np.asarray(draw(10**6, weights=weights))
    assert_follows((draws + 9_999) // 10_000, np.r_[0.99, np.full(100, 1e-4)])


@each_method
def test_a_million_weights_of_which_half_are_zero(draw):
    rng = np.random.default_rng(0)
    weights = (rng.random(10**6 + 1) * (rng.random(10**6 + 1) < 0.5)).astype(np.float32)
    assert weights[draw(10**6, weights=weights)].all()


@pytest.mark.parametrize("size", [2**24, 2**24 + 1])
def test_more_items_than_float32_can_count(size):
    draws = js.categorical(KEY, weights=np.ones(size, np.float32), sample_shape=100_000)
    assert_uniform(draws % 64, 64)
    assert_uniform(draws // 2**18 % 64, 64)


def test_deep_logits_keep_their_share():
    logits = np.r_[0, np.full(10**5, -20)].astype(np.float32)
    draws = js.categorical(KEY, logits=logits, sample_shape=2 * 10**7)
    assert_follows(draws > 0, [1, 10**5 * np.exp(-20)])


def test_half_precision():
    assert_uniform(one_per_key(100_000, logits=jnp.zeros(1000, jnp.bfloat16)), 1000)
    assert (one_per_key(10_000, weights=jnp.eye(1, 151_936, 5, jnp.float16)[0]) == 5).all()


def test_memory_is_not_draws_times_categories():
    draw = jax.jit(lambda logits: js.categorical(KEY, logits=logits, sample_shape=10**5))
    assert draw.lower(jnp.zeros(10**5)).compile().memory_analysis().temp_size_in_bytes < 10**7


def test_a_descent_does_not_store_the_children_that_it_reads():
    count = 2**20
    draw = jax.jit(lambda weights: js.categorical(KEY, weights=weights, sample_shape=count))
    program = draw.lower(jax.ShapeDtypeStruct((8 * count,), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < count * 8 * 4  # eight floats a draw


@pytest.mark.parametrize("sample_shape", [(), (0,), (3, 2), (5000,)])
@pytest.mark.parametrize("batch", [(), (0,), (2, 4)])
@pytest.mark.sweep
def test_shapes(sample_shape, batch):
    hot = np.arange(np.prod(batch, dtype=int)).reshape(batch)
    draws = js.categorical(KEY, weights=np.eye(20)[hot], sample_shape=sample_shape)
    assert draws.dtype == np.int32
    np.testing.assert_array_equal(draws, np.broadcast_to(hot, sample_shape + batch), strict=False)
    assert draws.shape == sample_shape + batch


def test_bad_keys():
    with pytest.raises(TypeError, match="PRNG key"):
        js.categorical(0, weights=[1])
    with pytest.raises(ValueError, match="single key"):
        js.categorical(jax.random.split(KEY), weights=[1])


@pytest.mark.parametrize("size", [4099, 17, 45, 64, 65, 256, 257, 1013])
@pytest.mark.sweep
def test_a_few_draws_from_each_row_reach_every_slice_of_its_folds(size):
    weights = np.float32(np.random.default_rng(size).random(size) * (np.arange(size) % 7 != 2))
    draw = jax.vmap(lambda key: js.categorical(key, weights=weights, sample_shape=-(-size // 300)))
    assert_follows(draw(jax.random.split(KEY, 100_000)), weights)


def test_draws_from_the_folds_of_one_row_are_independent():
    weights = np.zeros(600, np.float32)
    weights[[0, 47, 48, 570, 599]] = 1, 2, 3, 1, 2
    draw = jax.vmap(lambda key: js.categorical(key, weights=weights, sample_shape=2))
    pairs = np.asarray(draw(jax.random.split(KEY, 30_000)))
    assert_follows(pairs[:, 0] * 600 + pairs[:, 1], np.outer(weights, weights))


LONG_ROWS = np.float32(np.random.default_rng(0).integers(0, 4, (67, 4099)))


def test_a_row_of_extreme_scale_changes_no_draw():
    scales = np.ones((67, 1), np.float32)
    scales[[3, 5, 8], 0] = 2.0**126, 2.0**-149, 2.0**-70
    expected = js.categorical(KEY, weights=LONG_ROWS, sample_shape=9)
    scaled = js.categorical(KEY, weights=LONG_ROWS * scales, sample_shape=9)
    np.testing.assert_array_equal(scaled, expected)


@pytest.mark.parametrize("index", [0, 4000, 4098])
@pytest.mark.parametrize(
    ("value", "text"), [(np.nan, "NaN"), (np.inf, "infinite"), (-1e-45, "negative")]
)
def test_one_read_of_long_rows_finds_a_bad_weight_anywhere(value, text, index):
    rows = LONG_ROWS.copy()
    rows[5, index] = value
    with pytest.raises(ValueError, match=rf"{text} at index \(5, {index}\)"):
        js.categorical(KEY, weights=rows, sample_shape=9)


def test_an_accelerators_first_fold_gives_the_same_draws(monkeypatch):
    def draw():
        return jax.jit(lambda x: draw_by_folding(seed_of(KEY), read_weights(x), (9,)))(LONG_ROWS)[0]

    expected, schedules = draw(), device_schedules.FIRST_FOLD.schedule_names
    monkeypatch.setitem(schedules, "cpu", schedules["default"])
    np.testing.assert_array_equal(draw(), expected)
