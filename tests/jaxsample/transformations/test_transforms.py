"""Every function composes with JAX's transformations."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxsample as js
from tests.jaxsample.transformations.calls import CALLS, SIZE

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("quick_compiles")]
each_call = pytest.mark.parametrize("name", CALLS)


@functools.cache
def inputs():
    weights = np.random.default_rng(0).random((4, SIZE), np.float32)
    return jax.random.split(jax.random.key(0), 4), jnp.asarray(weights)


def checked(name):
    return functools.partial(CALLS[name], check=True)


def looped(name, keys, rows):
    return np.stack([checked(name)(key, row) for key, row in zip(keys, rows, strict=True)])


@each_call
def test_vmap_over_keys_is_a_loop(name):
    keys, rows = inputs()
    mapped = jax.vmap(checked(name), (0, None))(keys, rows[0])
    np.testing.assert_array_equal(mapped, looped(name, keys, [rows[0]] * 4))
    assert len(np.unique(mapped, axis=0)) > 1


@each_call
def test_vmap_inside_scan_inside_grad(name):
    """The gradient of the draws' log-likelihood, which has a closed form."""
    keys, rows = inputs()

    def lane(key, row):
        draws = checked(name)(key, row)
        return js.whole_support(weights=row).log_probs[draws % SIZE].sum(), draws

    def log_likelihood(rows):
        pairs = keys.reshape(2, 2), rows.reshape(2, 2, SIZE)
        terms, draws = lax.map(lambda pair: jax.vmap(lane)(*pair), pairs)
        return terms.sum(), draws.reshape(4, *draws.shape[2:])

    gradient, draws = jax.jit(jax.grad(log_likelihood, has_aux=True))(rows)
    expected = looped(name, keys, rows)
    np.testing.assert_array_equal(draws, expected)
    counts = np.stack([np.bincount(row.ravel() % SIZE, minlength=SIZE) for row in expected])
    weights = np.asarray(rows, np.float64)
    exact = counts / weights - counts.sum(1, keepdims=True) / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(gradient, exact, rtol=1e-5, atol=1e-6)


@each_call
@pytest.mark.parametrize("sharded", ["keys", "weights"])
def test_shard_map(name, sharded):
    keys, rows = jax.device_put(inputs(), jax.devices("cpu")[0])
    specs = (P("x"), P()) if sharded == "keys" else (P(), P("x"))
    mapped = jax.shard_map(
        lambda keys, rows: checked(name)(keys[0], rows[0])[None],
        mesh=Mesh(jax.devices("cpu")[:4], "x"),
        in_specs=specs,
        out_specs=P("x"),
    )
    each = (keys, [rows[0]] * 4) if sharded == "keys" else ([keys[0]] * 4, rows)
    np.testing.assert_array_equal(jax.jit(mapped)(*inputs()), looped(name, *each))


@each_call
def test_settings_do_not_change_the_draws(name):
    keys, rows = inputs()
    expected = checked(name)(keys[0], rows[0])
    with (
        jax.enable_x64(),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        draws = jax.jit(checked(name))(jax.random.key_data(keys[0]), rows[0].astype(np.float64))
    np.testing.assert_array_equal(draws, expected, strict=True)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "philox4x32", "philox2x32", "threefry4x32"])
def test_keys_of_every_implementation(impl):
    keys, rows = jax.random.split(jax.random.key(0, impl=impl), 4), inputs()[1]
    mapped = jax.vmap(checked("categorical"), (0, None))(keys, rows[0])
    np.testing.assert_array_equal(mapped, looped("categorical", keys, [rows[0]] * 4))
    assert len(np.unique(mapped, axis=0)) == 4


@each_call
def test_a_second_eager_call_compiles_nothing(name, caplog):
    keys, rows = inputs()
    second = keys[1], rows[1]
    checked(name)(keys[0], rows[0])
    with jax.log_compiles():
        checked(name)(*second)
    assert "Compiling" not in caplog.text


def test_prepared_objects_do_not_retrace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def draw(key, table, chain):
        return chain.step(key, table.sample(key))

    chex.clear_trace_counter()
    for scale in 1, 2:
        table = js.AliasTable.build(weights=[1, scale])
        chex.assert_shape(draw(inputs()[0][0], table, js.MarkovChain.from_matrix(np.eye(2))), ())
