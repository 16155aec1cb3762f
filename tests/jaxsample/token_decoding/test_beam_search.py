import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

import jaxsample as js
from tests.support.many_keys import assert_threshold_is_right, over_keys
from tests.support.oracles import normalise, ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform

KEY = jax.random.key(0)
INF = np.inf


# A Markov chain over three tokens, of which 2 ends the sequence, with a bias that grows.
TABLE = np.float32([[0.3, 0, -0.5], [1, -INF, 0], [np.nan] * 3])


def step(state, token, index):
    return jnp.asarray(TABLE)[token] + state["bias"], {"bias": state["bias"].at[token].add(0.4)}


def enumerate_sequences(length):
    log_probs = np.full((3,) * length, -INF)
    for sequence in itertools.product(range(3), repeat=length):
        total, bias, previous = 0.0, np.zeros(3), 0
        for token in sequence:
            if previous == 2:
                total += 0 if token == 2 else -INF
                continue
            total += log_softmax(TABLE[previous] + bias)[token]
            bias[previous] += 0.4
            previous = token
        log_probs[sequence] = total
    return log_probs.ravel()


SEARCH = (step, {"bias": np.zeros(3, np.float32)}, 3)


@pytest.mark.long
def test_beam_search_matches_exact_ordered_pairs():
    log_probs = enumerate_sequences(3)
    subsets = over_keys(lambda key: js.stochastic_beam_search(key, 2, *SEARCH, end_token=2))
    codes = sequence_codes(subsets.values, 3)
    assert_follows(sequence_codes(codes, 27), ordered_probabilities(np.exp(log_probs), 2))
    np.testing.assert_allclose(subsets.log_probs, log_probs[codes], atol=1e-5)
    assert_threshold_is_right(
        over_keys(lambda key: js.stochastic_beam_search(key, 4, *SEARCH, end_token=2))
    )


def test_ancestral_sampling():
    log_probs = enumerate_sequences(3)
    draws = js.ancestral_sampling(KEY, 50_000, *SEARCH, end_token=2)
    assert_follows(codes := sequence_codes(draws.values, 3), np.exp(log_probs))
    np.testing.assert_allclose(draws.log_probs, log_probs[codes], atol=1e-5)


def test_a_wide_plain_beam_is_the_whole_support_in_order():
    expected = np.sort(enumerate_sequences(3))[::-1]
    beam = js.beam_search(27, *SEARCH, end_token=2)
    np.testing.assert_allclose(beam.log_probs, expected, atol=1e-5)
    assert beam.log_rest == -INF
    narrow = js.beam_search(3, *SEARCH, end_token=2)
    left_out = np.delete(enumerate_sequences(3), sequence_codes(narrow.values, 3))
    np.testing.assert_allclose(narrow.log_rest, logsumexp(left_out), atol=1e-5)


def test_large_integer_logits_of_a_step_keep_their_differences():
    beam = js.beam_search(1, lambda state, *_: (state, state), jnp.int32([0, 1]) + 2**30, 1)
    np.testing.assert_allclose(beam.log_probs, -np.log1p(np.exp(-1)), rtol=1e-6)


@pytest.mark.long
def test_steps_with_vocabularies_of_different_sizes():
    steps = [lambda state, token, index, size=size: (jnp.zeros(size), state) for size in (2, 1, 3)]
    subset = js.stochastic_beam_search(KEY, 7, steps, None, 3)
    assert sorted(subset.values[subset.mask].tolist()) == [
        [a, 0, b] for a in (0, 1) for b in range(3)
    ]


@pytest.mark.long
def test_gradients_reach_the_state_and_closures():
    def total(bias, table):
        def model(state, token, index):
            return table[token] + state, state * 0.5

        subset = js.stochastic_beam_search(KEY, 3, model, bias, 4)
        return subset.log_probs.sum(), subset.values

    def rescored(bias, table, values):
        previous = jnp.pad(values[:, :-1], ((0, 0), (1, 0)))
        log_probs = jax.nn.log_softmax(table[previous] + bias * 0.5 ** jnp.arange(4)[:, None])
        return jnp.take_along_axis(log_probs, values[..., None], -1).sum()

    point = jnp.arange(3.0), jnp.eye(3)
    ours, values = jax.grad(total, (0, 1), has_aux=True)(*point)
    for found, expected in zip(ours, jax.grad(rescored, (0, 1))(*point, values), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_model_that_has_changed_is_traced_again():
    class Model:
        def step(self, state, token, index):
            return self.logits, state

    model = Model()
    for best in 0, 1:
        model.logits = jnp.eye(2)[best]
        assert js.beam_search(1, model.step, None, 1).values == best


def test_bad_logits_on_a_live_beam_raise():
    with pytest.raises(ValueError, match="a logit is NaN"):
        js.stochastic_beam_search(KEY, 9, *SEARCH)
    with pytest.raises(ValueError, match="end_token"):
        js.stochastic_beam_search(KEY, 2, *SEARCH, end_token=3)
    with pytest.raises(ValueError, match=r"NaN at index \(2, 0\)"):
        js.joint_without_replacement(KEY, 2, logits=TABLE)


@pytest.mark.parametrize("mask", [-1e9, -1e15, -1e30])
def test_sequences_under_three_masks_are_equally_likely(mask):
    logits = np.tile(np.float32([0, mask]), (6000, 4, 1))
    last = js.joint_without_replacement(KEY, 12, logits=logits).values[:, 11]
    assert (last.sum(-1) == 3).all()
    assert_uniform(last.argmin(-1), 4)


def test_sequences_under_a_deep_mask_keep_their_odds():
    logits = np.array([[0, -1e9 + 1], [0, -1e9], [np.log(3), 0]])
    subset = js.joint_without_replacement(KEY, 4, logits=np.tile(logits, (40_000, 1, 1)))
    deep = np.outer([0, 1, np.e, 0], [3, 1]).ravel()
    codes = sequence_codes(subset.values[:, 2:], 2)
    assert_follows(sequence_codes(codes, 8), ordered_probabilities(deep, 2))


def test_a_plain_beam_ranks_sequences_under_a_deep_mask():
    logits = jnp.array([[0, -1e9, -INF], [-1, 0, -2]])
    beam = js.beam_search(5, lambda state, token, index: (logits[index], state), None, 2)
    assert beam.values.tolist() == [[0, 1], [0, 0], [0, 2], [1, 1], [1, 0]]


# The prefix (1,) is the likeliest, and has no continuation.
MAZE = np.float32([[0, 1, 0.5], [-INF] * 3, [0.3, 0, 1]])
IN_THE_MAZE = (lambda state, token, index: (jnp.asarray(MAZE)[token], state), None, 2)
WAYS_OUT = normalise(logits=MAZE[0])[:, None] * [
    normalise(logits=MAZE[0]),
    [0] * 3,
    normalise(logits=MAZE[2]),
]


@pytest.mark.parametrize("check", [True, False])
def test_a_dead_end_is_dropped(check):
    beam = js.beam_search(2, *IN_THE_MAZE, check=check)
    assert beam.values.tolist() == [[2, 2], [2, 0]] and beam.mask.all()
    subset = js.stochastic_beam_search(KEY, 7, *IN_THE_MAZE, check=check)
    codes = sequence_codes(subset.values[subset.mask], 3)
    assert sorted(codes) == [0, 1, 2, 6, 7, 8]
    np.testing.assert_allclose(np.exp(subset.log_probs[:6]), WAYS_OUT.ravel()[codes], rtol=1e-5)
    with pytest.raises(ValueError, match="dead ends"):
        js.estimators.unordered_set(subset, jnp.ones(7))


@pytest.mark.long
def test_dead_ends_do_not_bias_what_is_drawn():
    subsets = over_keys(lambda key: js.stochastic_beam_search(key, 2, *IN_THE_MAZE))
    codes = sequence_codes(subsets.values, 3)
    assert_follows(codes[:, 0], WAYS_OUT)
    # Each sequence is included exactly when its score passes the threshold.
    weights = np.asarray(js.estimators.weights(subsets, "priority", check=False), np.float64)
    found = np.stack([(weights * (codes == code)).sum(-1) for code in range(9)], axis=-1)
    error = found.std(0) / np.sqrt(len(found))
    assert (abs(found.mean(0) - WAYS_OUT.ravel()) <= 5 * error).all() and error.max() < 2e-3
    draws = js.ancestral_sampling(KEY, 20_000, *IN_THE_MAZE)
    assert_follows(sequence_codes(draws.values[draws.log_probs > -INF], 3), WAYS_OUT)
    assert (draws.values[draws.log_probs == -INF] == 2**31 - 1).all()
    assert np.isnan(js.estimators.leave_one_out(draws, np.ones(20_000)))
    with pytest.raises(ValueError, match="dead end"):
        js.estimators.weights(draws)


def test_a_search_with_no_way_out_raises():
    with pytest.raises(ValueError, match=r"dead end.* at step 1"):
        js.beam_search(1, *IN_THE_MAZE)
    assert not js.beam_search(1, *IN_THE_MAZE, check=False).mask.any()


def test_a_dead_end_spoils_no_gradient():
    def total(bias):
        beam = js.beam_search(2, lambda s, t, _: (jnp.asarray(MAZE)[t] + s, s), bias, 2)
        return beam.log_probs.sum()

    expected = [1, 0, 3] - 2 * normalise(logits=MAZE[0]) - 2 * normalise(logits=MAZE[2])
    np.testing.assert_allclose(jax.grad(total)(jnp.zeros(3)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "as_model", [lambda function: function, partial], ids=["function", "object"]
)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.vmap(f))])
@pytest.mark.parametrize("search", [js.stochastic_beam_search, js.ancestral_sampling])
@pytest.mark.sweep
def test_the_model_stops_when_every_beam_has_ended(search, transform, as_model):
    calls = []

    def ends_at_step_2(state, token, index):
        jax.debug.callback(calls.append, index)
        return jnp.where(index < 2, jnp.array([0, 0, -INF]), jnp.array([-INF, -INF, 0])), state

    model = as_model(ends_at_step_2)
    run = transform(
        lambda key: search(key[0] if key.ndim else key, 2, model, None, 200, end_token=2)
    )
    sample = jax.block_until_ready(run(KEY[None]))
    jax.effects_barrier()
    assert sorted(map(int, calls)) == [0, 1, 2]
    assert (sample.values[..., :2] < 2).all() and (sample.values[..., 2:] == 2).all()
    np.testing.assert_allclose(sample.log_probs, np.log(1 / 4), rtol=1e-6)


def test_a_search_gives_the_same_eagerly_and_compiled():
    def search():
        return js.stochastic_beam_search(KEY, 3, partial(step), SEARCH[1], 9, end_token=2)

    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-5), search(), jax.jit(search)())


def test_a_python_number_as_the_state_takes_the_models_dtype():
    def rising(state, token, index):
        return jnp.array([1.0, state, -INF]), state + 0.75

    assert js.beam_search(1, rising, 0, 3, end_token=2).values.tolist() == [[0, 0, 1]]
