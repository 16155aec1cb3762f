import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._src.algorithms.alias_pool import draw_by_pool_and_descent
from jaxsample._src.algorithms.tree_descent import build_tree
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
    draws = jax.jit(draw_by_pool_and_descent, static_argnums=4)(
        tree, seed_of(KEY), (numbers, np.uint32(0)), (numbers % 2,), height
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
