import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js

KEY = jax.random.key(0)


def test_log_prob_broadcasts_against_the_batch():
    weights = np.arange(1.0, 7).reshape(2, 3)
    table = js.AliasTable.build(weights=weights)
    expected = np.log(weights / weights.sum(1, keepdims=True))
    np.testing.assert_allclose(table.log_prob([[0], [1], [2]]), expected.T, rtol=1e-6)
    np.testing.assert_allclose(table.log_prob(1), expected[:, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ({"logits": np.float32([7, -493, -np.inf])}, [0, -500, -np.inf]),
        ({"weights": np.float32([1e38, 1e-40, 0])}, [0, -78 * np.log(10), -np.inf]),
        ({"weights": [1e100, 1e-200, 0]}, [0, -300 * np.log(10), -np.inf]),
    ],
)
def test_log_prob_of_items_too_light_to_be_drawn(rows, expected):
    log_probs = js.AliasTable.build(**rows).log_prob([0, 1, 2])
    np.testing.assert_allclose(log_probs, expected, rtol=1e-6, atol=1e-6)


def test_log_prob_out_of_range_is_nan():
    assert np.isnan(js.AliasTable.build(weights=[1, 1]).log_prob([-1, 2, 2**32])).all()


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        ("logits", lambda x: jax.nn.log_softmax(x)[2]),
        ("weights", lambda x: jnp.log(x[2] / x.sum())),
    ],
)
def test_log_prob_is_differentiable(kind, reference):
    point = jnp.arange(11.0) / 4
    for derivative in jax.grad, jax.hessian:
        ours = derivative(lambda x: js.AliasTable.build(**{kind: x}).log_prob(2))(point)
        np.testing.assert_allclose(ours, derivative(reference)(point), rtol=1e-4, atol=1e-6)


def test_a_batched_table_is_a_batch_of_tables():
    weights = jnp.arange(24.0).reshape(2, 12)
    mapped = jax.jit(jax.vmap(lambda row: js.AliasTable.build(weights=row)))(weights)
    for table in mapped, pickle.loads(pickle.dumps(mapped)):
        np.testing.assert_array_equal(
            table.sample(KEY, 50), js.AliasTable.build(weights=weights).sample(KEY, 50)
        )
    assert jax.vmap(lambda table: table.sample(KEY))(mapped).shape == (2,)


def test_a_table_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        js.AliasTable.build(weights=[1])._urn = None


def test_a_table_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="at most"):
        jax.eval_shape(js.AliasTable.build, weights=jax.ShapeDtypeStruct((2**29 + 1,), np.float32))
