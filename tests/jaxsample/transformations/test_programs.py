"""Every function, inside the programs that users write."""

import functools
import gc
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.backend import get_backend

import jaxsample as js
from tests.jaxsample.checks.test_checks import TRACED_ERRORS
from tests.jaxsample.transformations.calls import CALLS, SIZE
from tests.jaxsample.transformations.test_transforms import checked, each_call, inputs, looped
from tests.support.programs import run_code

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]


def producers_in(function, *arguments):
    """The operations of the compiled program that read or write one of the long axes."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    sorts = re.findall(r"(?m)^.*\b20011\b.* sort\(", text)
    return (
        len(sorts),
        text.count('target="TopK"'),
        sorted(re.findall(r"\[[\d,]*\](?=\S* dot\()", text)),
    )


@each_call
def test_producers_are_left_as_they_are(name):
    def program(use, key, scores, matrix, vector):
        return use(key, lax.top_k(scores, SIZE)[0]), use(key, vector @ matrix)

    arguments = inputs()[0][0], np.ones(20_011, "f4"), np.ones((99, SIZE), "f4"), np.ones(99, "f4")
    alone = producers_in(functools.partial(program, lambda key, w: w), *arguments)
    sorts, top_ks, products = producers_in(functools.partial(program, checked(name)), *arguments)
    assert alone[0] == sorts == 0
    if name != "permuted":  # which reads no weights
        assert top_ks >= alone[1] == 1 and products == alone[2]


@each_call
def test_in_a_cond_in_a_while_loop_under_vmap(name):
    """A lane that is not in use holds NaN, which JAX computes with all the same."""
    keys, rows = inputs()
    expected = looped(name, keys, rows)

    def lane(key, row, turns):
        def turn(state):
            done, total = state
            is_in_use = (done < turns) & (done % 2 == 0)
            call = functools.partial(CALLS[name], key, jnp.where(is_in_use, row, np.nan), is_in_use)
            return done + 1, lax.cond(done % 2 == 0, lambda: total + call(), lambda: total)

        return lax.while_loop(lambda state: state[0] < turns, turn, (0, 0 * expected[0]))[1]

    totals = jax.jit(jax.vmap(lane))(keys, rows, jnp.array([1, 0, 4, 5]))
    np.testing.assert_array_equal(totals.T, expected.T * [1, 0, 2, 3])


@each_call
def test_a_key_counts_as_used(name):
    key, weights = jax.random.key(0), inputs()[1][0]
    with jax.debug_key_reuse(True):
        checked(name)(key, weights)
        if name == "permuted":  # which, like fold_in, is meant to get its key again
            assert jax.random.bits(key).shape == ()
        else:
            with pytest.raises(jax.errors.KeyReuseError):
                jax.random.bits(key)


def test_a_key_that_is_used_twice_under_jit():
    @jax.jit
    def twice(key):
        return js.categorical(key, weights=[1, 2]) + js.choice(key, 5)

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        twice(jax.random.key(0))


def growth(call, times):
    """The compiled programs and arrays that `times` more calls leave alive."""

    def alive():
        gc.collect()
        return np.array([len(get_backend().live_executables()), len(get_backend().live_arrays())])

    call(0), call(1)
    before = alive()
    for turn in range(2, times + 2):
        call(turn)
    return (alive() - before).max()


@each_call
def test_eager_calls_keep_nothing(name):
    rows = np.asarray(inputs()[1])
    assert growth(lambda i: checked(name)(jax.random.key(i), jnp.asarray(rows[i % 4])), 300) <= 0


class Model:
    table = np.eye(3, dtype=np.float32)

    def step(self, state, token, index):
        return jnp.asarray(self.table)[token], state

    def apply(self, scale, state, token, index):
        return scale * jnp.asarray(self.table)[token], state

    def cost(self, value):
        return value * self.table[0, 0]

    def surrogate(self, key, theta):
        return theta * jax.random.normal(key)


KEY = np.uint32([0, 1])
NEW_EACH_TIME = {
    "method": lambda i: js.stochastic_beam_search(KEY, 2, Model().step, None, 3),
    "closure": lambda i: js.beam_search(2, lambda s, t, _: (jnp.ones(3) * i, s), None, 3),
    "partial": lambda i: js.ancestral_sampling(
        KEY, 2, functools.partial(Model.step, Model), None, 3
    ),
    "method with parameters": lambda i: js.beam_search(
        1, jax.tree_util.Partial(Model().apply, np.float32(i)), None, 2
    ),
    "list": lambda i: js.beam_search(1, [lambda s, t, _: (jnp.ones(3) * i, s)] * 2, None, 2),
    "jitted": lambda i: js.beam_search(2, jax.jit(Model().step), None, 3),
    "merge": lambda i: js.estimators.merge([1, 1, 2]).map(Model().cost),
    "moments": lambda i: js.estimators.gradient_moments(KEY, Model().surrogate, 1.0, 4),
    "filling buffer": lambda i: (js.choice(KEY, 9 + i, 4), js.choice(KEY, 9 + i, 4, False)),
    "positions": lambda i: js.permuted(KEY, 9 + i, 4),
}


@pytest.mark.parametrize("name", NEW_EACH_TIME)
def test_new_functions_and_sizes_are_not_kept(name):
    assert growth(NEW_EACH_TIME[name], 3) <= 0


def test_a_function_that_is_kept_is_traced_once():
    traces, model = [], Model()

    def step(*arguments):
        traces.append(1)
        return model.step(*arguments)

    model.apply = types.MethodType(lambda self, scale, *arguments: step(*arguments), model)
    for scale in np.float32([1, 2, 3]):
        js.beam_search(1, step, None, 9)
        js.beam_search(1, jax.tree_util.Partial(model.apply, np.array(scale)), None, 9)
    assert len(traces) == 2


def test_the_measure_of_growth_sees_a_leak():
    kept = []
    assert growth(lambda i: kept.append(jax.jit(lambda x: x + i).lower(0).compile()), 3) == 3


def test_a_checked_step_is_cached_and_still_loud(tmp_path):
    code = f"""
        import jax, jax.numpy as jnp, jaxsample as js
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        key, weights, hits = jax.random.key(0), jnp.array([[1.0, 2], [3, -4]]), []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
        try:
            jax.jit(lambda k, w: js.categorical(k, weights=w))(key, weights).block_until_ready()
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            print("negative in row 1" in str(error), any("cache_hits" in hit for hit in hits))
    """
    assert [run_code(code).split() for _ in range(2)] == [["True", "False"], ["True", "True"]]


def test_one_line_turns_every_check_off():
    step = jax.jit(lambda weights: js.categorical(KEY, weights=weights))
    bad = jnp.zeros(3)
    for _ in range(2):  # so that each setting meets the other's cached code
        with pytest.raises(TRACED_ERRORS, match="all zero"):
            step(bad).block_until_ready()
        with js.checks(False):
            assert step(bad) == js.categorical(KEY, weights=bad) == 2**31 - 1
            assert "custom_call" not in step.lower(bad).as_text()
            with js.checks(True), pytest.raises(ValueError, match="all zero"):
                js.categorical(KEY, weights=bad)
