"""Bad values raise, however the call is transformed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax

import jaxsample as js

KEY = jax.random.key(0)
BAD_INDEX = np.iinfo(np.int32).max
TRACED_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
NAN, INF = np.nan, np.inf

BAD_WEIGHTS = [
    ([0.5, NAN, 0.5], "a weight is NaN"),
    ([0.5, -NAN, 0.5], "a weight is NaN"),
    ([0.8, -0.3, 0.5], "a weight is negative"),
    ([0.8, -1e-42, 0.5], "a weight is negative"),
    ([0.8, -INF, 0.5], "a weight is negative"),
    ([1, INF, 1], "a weight is infinite"),
    ([-1, INF, 1e30], "a weight is infinite"),
    ([0, -0.0, 0], "weights are all zero"),
]
BAD_LOGITS = [
    ([0, NAN, 0], "a logit is NaN"),
    ([0, INF, 500], "a logit is +inf"),
    ([-INF] * 3, "logits are all -inf"),
]
BAD_ROWS = [("weights", *row) for row in BAD_WEIGHTS] + [("logits", *row) for row in BAD_LOGITS]

ENTRIES = {
    "categorical": lambda w, **check: js.categorical(KEY, weights=w, **check),
    "many draws": lambda w, **check: js.categorical(
        KEY, weights=jnp.pad(w, (0, 9)), sample_shape=99, **check
    ),
    "table": lambda w, **check: js.AliasTable.build(weights=w, **check).sample(KEY),
    "choice": lambda w, **check: js.choice(KEY, 3, p=w, **check),
    "distinct choice": lambda w, **check: js.choice(KEY, 3, 2, False, w, **check),
    "transition": lambda w, **check: js.transition(KEY, w[None], 0, **check),
    "chain": lambda w, **check: js.MarkovChain.from_matrix(w[None], **check).step(KEY, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("kind", "row", "cause"), BAD_ROWS)
def test_concrete_errors_name_the_cause_and_the_place(kind, row, cause, dtype):
    rows = np.array([[1, 1, 1], [1, 1, 1], row], dtype)
    place = " in row 2" if "all" in cause else " at index (2, 1)"
    for call in js.AliasTable.build, lambda **rows: js.categorical(KEY, **rows):
        with pytest.raises(ValueError, match=re.escape(cause + place)):
            call(**{kind: rows})


@pytest.mark.parametrize(("kind", "row", "cause"), BAD_ROWS)
def test_traced_errors_name_the_cause(kind, row, cause):
    with pytest.raises(TRACED_ERRORS, match=re.escape(cause)):
        jax.jit(js.categorical)(KEY, **{kind: np.float32(row)}).block_until_ready()


@pytest.mark.parametrize("size", [5000, 100_003])
@pytest.mark.parametrize(
    ("value", "cause"), [(NAN, "NaN"), (-1e-42, "negative"), (INF, "infinite")]
)
def test_one_bad_weight_among_many(size, value, cause):
    for place in 0, size // 2, size - 1:
        weights = np.ones(size, np.float32)
        weights[place] = value
        with pytest.raises(ValueError, match=f"{cause} at index {place}"):
            js.categorical(KEY, weights=weights)


def test_a_negative_float64_too_small_for_float32():
    with pytest.raises(ValueError, match="negative at index 1"):
        js.categorical(KEY, weights=[1, -1e-60])


TRANSFORMS = {
    "vmap": jax.vmap,
    "nested vmap": lambda f: lambda rows: jax.jit(jax.vmap(jax.vmap(f)))(rows[None]),
    "scan": lambda f: lambda rows: lax.map(f, rows),
    "grad": lambda f: jax.jit(jax.grad(lambda rows: (jax.vmap(f)(rows) * rows.sum()).sum())),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.sweep
def test_one_bad_lane_raises(entry, transform):
    call = TRANSFORMS[transform](ENTRIES[entry])
    rows = jnp.ones((2, 3))
    assert np.isfinite(call(rows)).all()
    with pytest.raises(TRACED_ERRORS, match="a weight is negative"):
        call(rows.at[1, 1].set(-1)).block_until_ready()


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.sweep
def test_unchecked_bad_rows_give_the_largest_int32(entry):
    call = jax.jit(jax.vmap(lambda w: ENTRIES[entry](w, check=False)))
    draws = call(np.float32([[1, 2, 3]] + [row for row, _ in BAD_WEIGHTS]))
    assert (draws[0] < 3).all()
    assert (draws[1:] == BAD_INDEX).all()


def test_unchecked_bad_rows_have_nan_log_probabilities():
    for kind, row, _ in BAD_ROWS:
        assert np.isnan(js.AliasTable.build(**{kind: row}, check=False).log_prob([0, 1, 2])).all()


def test_a_check_survives_when_only_a_gradient_is_used():
    def log_prob(weights):
        return js.AliasTable.build(weights=weights).log_prob(0)

    def partial_sum(logits):
        subset = js.without_replacement(KEY, 2, logits=logits)
        return js.estimators.exact(subset, subset.values)

    for loss, text in (log_prob, "negative"), (partial_sum, "whole support"):
        with pytest.raises(TRACED_ERRORS, match=text):
            jax.jit(jax.grad(loss))(jnp.array([0.8, -0.3, 0.5])).block_until_ready()


def test_only_the_check_calls_the_host():
    def lowered(call, *args):
        return jax.jit(call).lower(*args).as_text()

    weights = jnp.ones(3)
    assert "custom_call" in lowered(ENTRIES["categorical"], weights)
    assert "custom_call" not in lowered(lambda w: ENTRIES["categorical"](w, check=False), weights)
    table = js.AliasTable.build(weights=weights)
    assert "custom_call" not in lowered(lambda t: t.sample(KEY), table)


@pytest.mark.parametrize(("row", "cause"), BAD_WEIGHTS)
def test_sparse_errors_name_the_cause_and_the_place(row, cause):
    place = " in row 1" if "all" in cause else " at index (1, 1)"
    with pytest.raises(ValueError, match=re.escape(cause + place)):
        js.MarkovChain.from_sparse(scipy.sparse.csr_array([[0, 0, 1], row]))


def test_too_few_drawable_items():
    weights = jnp.array([0, 0.5, 0, 0.5, 0])
    with pytest.raises(ValueError, match="4 were asked for, and 2 are drawable"):
        js.choice(KEY, 5, 4, False, weights)
    with pytest.raises(TRACED_ERRORS, match="too few non-zero weights"):
        jax.jit(lambda p: js.choice(KEY, 5, 4, False, p))(weights).block_until_ready()
    assert sorted(js.choice(KEY, 5, 3, False, weights, check=False)) == [1, 3, BAD_INDEX]


STEPS = {
    "transition": lambda *args, **check: js.transition(KEY, *args, **check),
    "step": lambda matrix, *args, **check: js.MarkovChain.from_matrix(matrix).step(
        KEY, *args, **check
    ),
    "simulate": lambda matrix, states, *args, **check: js.MarkovChain.from_matrix(matrix).simulate(
        KEY, states, 2, *args, **check
    )[-1],
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("state", [-1, 3, 2**32 + 1])
def test_a_state_out_of_range(step, state):
    with pytest.raises(ValueError, match=f"state is out of range: got {state} at position 1"):
        step(np.eye(3), [2, state])
    assert step(np.eye(3), [2, state], check=False).tolist() == [2, BAD_INDEX]


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_traced_state_or_action_out_of_range(step):
    call = jax.jit(jax.vmap(lambda state, action: step(np.ones((3, 2, 3)), state, action)))
    with pytest.raises(TRACED_ERRORS, match="state is out of range"):
        call(jnp.array([0, 3]), jnp.array([0, 0])).block_until_ready()
    with pytest.raises(TRACED_ERRORS, match="action is out of range"):
        call(jnp.array([0, 0]), jnp.array([0, 2])).block_until_ready()


@pytest.mark.parametrize("count", [1, 5, 500])
def test_transition_checks_the_rows_it_draws_from(count):
    matrix = np.ones((3, 12))
    matrix[:2, 4] = NAN
    assert (js.transition(KEY, matrix, [2] * count) < 12).all()
    with pytest.raises(ValueError, match=re.escape("NaN at index (1, 4)")):
        js.transition(KEY, matrix, [1] * count)


def rows_with_one_bad():
    return jnp.ones((2, 3, 4)).at[1, 2, 3].set(-1)


def bad_step(state, token, index):
    return jnp.where(index == 2, NAN, state), state


NAMED = {
    "categorical: a weight is negative in row (1, 2)": lambda w: js.categorical(KEY, weights=w),
    "categorical: a weight is negative in row 2 in vmap lane 1": jax.vmap(ENTRIES["categorical"]),
    "choice: a weight is negative in vmap lane (1, 2)": jax.vmap(
        jax.vmap(lambda w: js.choice(KEY, 4, 2, False, w))
    ),
    "resample: a weight is negative in row (1, 2)": lambda w: js.resample(KEY, 2, weights=w),
    "without_replacement: too few non-zero weights to draw without replacement in row (1, 2)": (
        lambda w: js.without_replacement(KEY, 4, weights=w.clip(0))
    ),
    "AliasTable.build: a weight is negative in row (1, 2)": lambda w: js.AliasTable.build(
        weights=w
    ),
    "transition: a weight is negative in row (1, 2)": lambda w: js.transition(KEY, w, [0, 0, 1], 2),
    "transition: an action is out of range at position 1": lambda w: js.transition(
        KEY, w, 0, [0, 3]
    ),
    "MarkovChain.from_matrix: a weight is negative in row (1, 2)": js.MarkovChain.from_matrix,
    "SumTree.update: a weight is negative at position 3": lambda w: js.SumTree.empty(9).update(
        jnp.arange(4), w[1, 2]
    ),
    "beam_search: a logit is NaN at step 2": lambda w: js.beam_search(2, bad_step, w[0, 0], 5),
}


@pytest.mark.parametrize("message", NAMED)
@pytest.mark.sweep
def test_an_error_under_jit_names_the_function_the_cause_and_the_row(message):
    with pytest.raises(TRACED_ERRORS, match=re.escape(f"jaxsample.{message}")):
        jax.block_until_ready(jax.jit(NAMED[message])(rows_with_one_bad()))


def test_the_first_of_many_bad_rows_is_named():
    weights = jnp.ones((3_000_000, 1)).at[2_500_001:].set(0)
    with pytest.raises(TRACED_ERRORS, match="all zero in row 2500001"):
        jax.jit(ENTRIES["categorical"])(weights).block_until_ready()


def test_finished_lanes_are_skipped_with_where():
    def deaths(key, count, skips):
        def die(state):
            count, steps = state
            where = count > 0 if skips else None
            kind = js.categorical(key, weights=count * jnp.array([0, 1]), where=where)
            return count - kind, steps + 1

        return lax.while_loop(lambda state: state[0] > 0, die, (count, 0))[1]

    run = jax.jit(jax.vmap(deaths, (None, 0, None)), static_argnums=2)
    assert run(KEY, jnp.array([3, 1, 5]), True).tolist() == [3, 1, 5]
    with pytest.raises(TRACED_ERRORS, match=r"all zero in vmap lane 1.*where="):
        run(KEY, jnp.array([3, 1, 5]), False).block_until_ready()


def test_where_leaves_the_other_rows_drawn_and_checked():
    logits = np.random.default_rng(0).normal(size=(3, 50))
    expected = np.array(js.categorical(KEY, logits=logits, sample_shape=9))
    logits[0], expected[:, 0] = NAN, 0
    found = js.categorical(KEY, logits=logits, sample_shape=9, where=[False, True, True])
    np.testing.assert_array_equal(found, expected)
    logits[2, 7] = NAN
    with pytest.raises(ValueError, match=re.escape("NaN at index (2, 7)")):
        js.categorical(KEY, logits=logits, where=[False, True, True])
    with pytest.raises(ValueError, match="skips whole rows"):
        js.categorical(KEY, logits=logits, where=logits > 0)
    with pytest.raises(TypeError, match="booleans"):
        js.categorical(KEY, logits=logits, where=[0, 2, 1])


@pytest.mark.parametrize("name", ["transition", "step"])
def test_a_masked_chain_keeps_its_state(name):
    step, swap = STEPS[name], np.array([[0, 1], [1, 0]])
    assert step(swap, [0, 0, -7], where=[True, False, False]).tolist() == [1, 0, -7]
    with pytest.raises(ValueError, match="got 9 at position 2"):
        step(swap, [0, -7, 9], where=[True, False, True])


def test_a_masked_chain_may_stand_in_a_bad_row():
    matrix = [[0, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert js.transition(KEY, matrix, [0, 1], where=[False, True]).tolist() == [0, 2]
    with pytest.raises(ValueError, match="all zero in row 2"):
        js.transition(KEY, matrix, [0, 2], where=[False, True])


def test_a_traced_check_raises_only_in_its_own_lanes():
    call = jax.jit(jax.vmap(lambda w, check: js.resample(KEY, 1, weights=w, check=check)))
    weights = jnp.array([[0, 0], [0, 1], [0, 0]])
    assert call(weights, jnp.array([False, True, False]))[1] == 1
    with pytest.raises(TRACED_ERRORS, match=r"vmap lane 2.*check="):
        call(weights, jnp.array([False, True, True])).block_until_ready()
