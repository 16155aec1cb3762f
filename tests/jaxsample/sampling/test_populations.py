"""What `choice` and `permutation` draw from: traced numbers, frames, and sizes at the limits."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsample as js
from tests.jaxsample.checks.test_checks import TRACED_ERRORS
from tests.support.oracles import ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform

KEY = jax.random.key(0)
SIZED = {
    "with replacement": lambda n, **check: js.choice(KEY, n, (2, 3), **check),
    "without": lambda n, **check: js.choice(KEY, n, (2, 3), False, **check),
    "permuted": lambda n, **check: js.permuted(KEY, n, jnp.arange(6), **check),
}


@pytest.mark.parametrize("call", SIZED.values(), ids=SIZED)
@pytest.mark.sweep
def test_a_traced_number_draws_as_a_static_one(call):
    sizes = [6, 64, 65, 10_000, 2**31 - 1]
    static = jax.jit(lambda: [call(n) for n in sizes])()
    np.testing.assert_array_equal(jax.jit(jax.vmap(call))(jnp.array(sizes)), static)
    np.testing.assert_array_equal([call(n) for n in sizes], static)
    for bad in 0, -1, np.uint32(2**31):
        with pytest.raises(TRACED_ERRORS, match=r"too small|out of range"):
            jax.jit(call)(bad).block_until_ready()
        assert (jax.jit(lambda n: call(n, check=False))(bad) == 2**31 - 1).all()
    with pytest.raises(TypeError, match="one integer"):
        jax.jit(call)(9.0)


def test_a_traced_number_with_too_few_items_or_with_weights():
    with pytest.raises(TRACED_ERRORS, match=r"choice: the number of items is too small"):
        jax.jit(SIZED["without"])(5).block_until_ready()
    with pytest.raises(TypeError, match="weight of zero"):
        jax.jit(lambda n: js.choice(KEY, n, p=jnp.ones(3)))(3)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_independent_shuffles(axis):
    items = np.moveaxis(np.broadcast_to(np.arange(3), (200, 90, 3)), -1, axis)
    orders = np.moveaxis(js.permutation(KEY, items, axis, independent=True), axis, -1)
    assert_follows(sequence_codes(orders, 3), ordered_probabilities(np.ones(3), 3))
    assert_uniform(orders[::2, :, 0] * 3 + orders[1::2, :, 0], 9)


def test_an_axis_that_a_range_does_not_have():
    with pytest.raises(ValueError, match="axis 3"):
        js.permutation(KEY, 10, axis=3)
    assert js.permutation(KEY, np.ones((2, 0)), 1, independent=True).shape == (2, 0)


def test_frames_of_nullable_columns():
    plain = np.arange(12).reshape(6, 2) % 2 + [[0, 2**24]]
    frame = pd.DataFrame(plain, dtype="Int64")
    np.testing.assert_array_equal(
        js.permutation(KEY, frame), js.permutation(KEY, plain), strict=True
    )
    np.testing.assert_array_equal(js.permuted(KEY, 2**30, frame), js.permuted(KEY, 2**30, plain))
    frame.iloc[0, 0] = pd.NA
    with pytest.raises(TypeError, match="must hold numbers"):
        js.permutation(KEY, frame)


@pytest.mark.parametrize(
    "call",
    [
        lambda flag: js.choice(KEY, 3, 2, flag),
        lambda flag: js.SumTree.build(weights=[1]).sample(KEY, stratified=flag),
        lambda flag: js.without_replacement(KEY, 1, weights=[1], allow_short=flag),
        lambda flag: js.streams.Sequential(9).batch(0, 2, drop_last=flag),
    ],
)
@pytest.mark.parametrize("flag", [8, "no", [0.2, 0.3, 0.5]])
def test_a_value_in_place_of_a_flag_is_not_read_as_true(call, flag):
    with pytest.raises(TypeError, match="True or False"):
        call(flag)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda w: js.AliasTable.build(weights=w), 2**29),
        (lambda w: js.streams.Weighted(0, weights=w), 2**29),
        (lambda w: js.MarkovChain.from_matrix(w[None]), 2**29),
        (lambda w: js.SumTree.build(weights=w), 2**30),
        (lambda w: js.categorical(KEY, logits=w), 2**31 - 1),
        (lambda w: js.permutation(KEY, w), 2**31 - 1),
    ],
)
def test_a_size_past_its_limit_is_refused_before_any_copy(call, limit, dtype):
    tracemalloc.start()
    with pytest.raises(ValueError, match=str(limit)):
        call(np.broadcast_to(dtype(1), limit + 1))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize("count", [2**31, 2**31 + 1, 2**32])
def test_draws_up_to_the_limit_are_accepted(count):
    def draws():
        table, weights = js.AliasTable.build(weights=[1, 2]), jnp.ones(99)
        many = js.categorical(KEY, weights=weights, sample_shape=count)
        return many, table.sample(KEY, count), js.choice(KEY, 5, count)

    assert {draw.shape for draw in jax.eval_shape(draws)} == {(count,)}
    with pytest.raises(ValueError, match="between 0 and 4294967296"):
        js.choice(KEY, 5, 2**32 + 1)


@pytest.mark.parametrize("depth", [0, -1e9])
@pytest.mark.sweep
def test_ties_in_a_long_order_do_not_go_by_index(depth):
    """Were they to, 50.8% of the neighbours would ascend."""
    logits = np.full(2_000_003, depth, np.float32)
    logits[0] = 0
    order = js.streams.Weighted(KEY, logits=logits, replace=False).batch(0, len(logits)).indices
    np.testing.assert_array_equal(np.sort(order), np.arange(len(logits)))
    assert abs((np.diff(order) > 0).mean() - 0.5) < 1e-3
