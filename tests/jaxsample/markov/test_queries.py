"""Logits, sinks, log-probabilities and hitting times."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from scipy.special import log_softmax

import jaxsample as js
from tests.support.stats import assert_follows

KEY = jax.random.key(0)
COUNTS = np.array([[2, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 5], [3, 0, 1, 0]])
CHANCES = np.where(COUNTS.any(1)[:, None], COUNTS / COUNTS.sum(1, keepdims=True).clip(1), np.eye(4))


def from_traced(matrix, **options):
    return jax.jit(lambda m: js.MarkovChain.from_sparse(m, **options))(BCOO.fromdense(matrix))


BUILDERS = {
    "matrix": js.MarkovChain.from_matrix,
    "logits": lambda m, **options: js.MarkovChain.from_logits(jnp.log(m), **options),
    "scipy": lambda m, **options: js.MarkovChain.from_sparse(scipy.sparse.coo_array(m), **options),
    "traced": from_traced,
}
each_builder = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


@each_builder
@pytest.mark.sweep
def test_sinks_stay_put(build):
    chain, states = build(COUNTS, empty_rows="stay"), np.arange(4)
    log_probs = chain.log_prob(states[:, None], states)
    np.testing.assert_allclose(np.exp(log_probs), CHANCES, rtol=1e-6)
    starts = np.arange(40_000) % 4
    assert_follows(4 * starts + chain.step(KEY, starts), CHANCES)
    assert np.isnan(chain.log_prob([4, 0, 0], [0, 4, -1])).all()


@each_builder
@pytest.mark.sweep
def test_an_empty_row_of_an_action_keeps_its_state(build):
    chain = build(np.stack([COUNTS, 0 * COUNTS], axis=1), empty_rows="stay")
    assert chain.step(KEY, np.arange(4), 1).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(np.exp(chain.log_prob(2, 3, [0, 1])), [5 / 6, 0], rtol=1e-6)


@pytest.mark.parametrize("name", ["matrix", "logits", "scipy"])
def test_staying_hides_no_other_fault(name):
    build = BUILDERS[name]
    with pytest.raises(ValueError, match=r'in row 1.*empty_rows="stay"'):
        build(COUNTS)
    with pytest.raises(ValueError, match=r"NaN at index \(1, 0\)"):
        build(np.array([[0, 0], [np.nan, 0]]), empty_rows="stay")
    with pytest.raises(ValueError, match="as many successors"):
        build(COUNTS[:3], empty_rows="stay")
    assert build(np.zeros((2, 2)), empty_rows="stay").simulate(KEY, 1, 2).tolist() == [1, 1]


def test_log_probabilities_far_below_float32():
    logits = np.float32([[0, -500], [1e9, 0]])
    found = js.MarkovChain.from_logits(logits).log_prob([[0], [1]], [0, 1])
    np.testing.assert_allclose(found, log_softmax(logits, -1), rtol=1e-6)
    chain = js.MarkovChain.from_matrix([[1, 1e-200], [0, 0]], empty_rows="stay")
    np.testing.assert_allclose(chain.log_prob([0, 1], 1), [np.log(1e-200), 0], rtol=1e-6)


def test_sinks_and_impossible_steps_give_finite_gradients():
    def likelihood(counts):
        log_probs = js.MarkovChain.from_matrix(counts, empty_rows="stay").log_prob(
            [0, 1, 0], [1, 1, 2]
        )
        return log_probs[:2].sum()

    expected = np.zeros((4, 4))
    expected[0] = np.array([0, 1, 0, 0]) - 1 / 4
    gradient = jax.grad(likelihood)(jnp.float32(COUNTS))
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def ring(size):
    return js.MarkovChain.from_matrix(np.roll(np.eye(size), 1, 0) + np.roll(np.eye(size), -1, 0))


@pytest.mark.parametrize("chains", [(), (5,), (30, 9)])
@pytest.mark.parametrize("targets", [20, [20, 21], np.arange(20, 31), np.arange(60) == 20, []])
@pytest.mark.sweep
def test_hitting_times_are_those_of_the_simulated_paths(chains, targets):
    states = np.arange(np.prod(chains, dtype=int)).reshape(chains) * 5 % 60
    path = np.concatenate([states[None], ring(60).simulate(KEY, states, 600)])
    wanted = np.flatnonzero(targets) if np.asarray(targets).dtype == bool else targets
    hits = np.isin(path, wanted)
    expected = np.where(hits.any(0), hits.argmax(0), 601)
    np.testing.assert_array_equal(ring(60).hitting_times(KEY, states, targets, 600), expected)


def test_the_mean_hitting_time_and_an_early_stop():
    """Two billion steps would never end."""
    run = jax.vmap(lambda key: ring(10).hitting_times(key, 3, 0, 2**31 - 3))
    times = np.asarray(run(jax.random.split(KEY, 20_000)))
    assert abs(times.mean() - 3 * 7) < 5 * times.std() / np.sqrt(len(times)) < 1


def test_bad_targets_and_states():
    with pytest.raises(ValueError, match="index is out of range: got 4 at position 1"):
        ring(4).hitting_times(KEY, 0, [1, 4], 9)
    with pytest.raises(ValueError, match="state is out of range: got -1"):
        ring(4).hitting_times(KEY, -1, 1, 9)
    with pytest.raises(ValueError, match="4 booleans"):
        ring(4).hitting_times(KEY, 0, [True, False], 9)
    assert ring(4).hitting_times(KEY, [1, 7], 1, 9, check=False).tolist() == [0, 2**31 - 1]


@each_builder
@pytest.mark.sweep
def test_a_run_ends_when_the_other_chains_are_in_sinks(build):
    chain = build(np.array([[0, 1, 1], [0, 0, 0], [0, 0, 5]]), empty_rows="stay")
    for count in 9, 900:
        times = chain.hitting_times(KEY, np.zeros(count, int), {1}, 2**31 - 3)
        assert set(times.tolist()) == {1, 2**31 - 2}


def test_a_frame_whose_axes_disagree_and_a_batch_of_chains():
    frame = pd.DataFrame({"a": {"b": 1}, "b": {"a": 1}}).fillna(0)
    with pytest.raises(ValueError, match="rows' order"):
        js.MarkovChain.from_matrix(frame)
    assert js.transition(KEY, frame[frame.index], 0) == 1
    with pytest.raises(ValueError, match="batch of chains"):
        jax.vmap(js.MarkovChain.from_matrix)(jnp.ones((2, 3, 3))).log_prob(0, 1)
