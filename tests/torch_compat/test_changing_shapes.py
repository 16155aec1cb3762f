"""New sizes seldom compile, and padding them changes no sampler's order."""

import jax
import numpy as np
import pytest
import torch

import jaxsample as js
import torch_compat as tc
from jaxsample._interop import PaddedWeighted, with_order_version
from tests.support.compilations import compilations


def test_a_decoding_loop_and_pools_of_many_lengths_compile_nothing():
    with compilations() as events:
        for rows in range(120, 0, -7):
            tc.multinomial(torch.rand(rows, 32_000), 1)
        for size in range(1000, 200_000, 9973):
            tc.multinomial(torch.rand(size), 64)
            tc.multinomial(torch.rand(size), 64, True)
    assert not events


def weighted(size, replacement):
    return next(iter(tc.WeightedRandomSampler(torch.rand(size), size, replacement)))


MATRIX = torch.rand(37, 37)
CALLS = {
    "many draws": lambda size: tc.multinomial(torch.rand(size), 32 * size, True),
    "many rows": lambda size: tc.multinomial(torch.rand(size * 20, 7), 1),
    "transition": lambda size: tc.transition(MATRIX, torch.randint(37, (size,))),
    "step": lambda size: tc.MarkovChain.from_matrix(MATRIX).step(torch.randint(37, (size,))),
    "sampler": lambda size: weighted(size, True),
    "distinct sampler": lambda size: weighted(size, False),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_size_between_the_same_powers_of_two_compiles_nothing(call):
    call(20_011)
    with compilations() as events:
        for size in 16_385, 23_456, 2**15:
            call(size)
    assert not events


@pytest.mark.parametrize("replacement", [True, False])
def test_a_sampler_compiles_once_for_all_small_sizes(replacement):
    weighted(100, replacement)
    with compilations() as events:
        for size in 1, 1000, 4095, 4096, 4097, 2**15:
            weighted(size, replacement)
    assert not events


def test_a_small_share_of_a_shrinking_pool_compiles_once():
    def draw(size):
        return list(tc.WeightedRandomSampler(torch.rand(size), size // 50, replacement=False))

    draw(30_000)
    with compilations() as events:
        assert [len(set(draw(size))) for size in (20_000, 5_000, 1_000)] == [400, 100, 20]
    assert not events


def test_a_bad_state_among_many_is_named_by_its_own_position():
    states = torch.zeros(3, 7001, dtype=torch.int64)
    states[2, 7000] = 37
    for step in lambda x: tc.transition(MATRIX, x), tc.MarkovChain.from_matrix(MATRIX).step:
        with pytest.raises(tc.SamplingError, match=r"\(2, 7000\)"):
            step(states)


def some_weights(kind, size):
    rng = np.random.default_rng(size)
    return {
        "smooth": np.float32(rng.random(size)),
        "integers": rng.integers(1, 9, size, np.int32),
        "steep": np.exp(rng.normal(0, 100, size).clip(-700, 700)),
    }[kind]


@pytest.mark.parametrize(
    ("size", "length", "replace", "kind", "order_version"),
    [
        (1003, 700, False, "smooth", 2),
        (1, 3, True, "smooth", 2),
        (70_001, 50_000, True, "smooth", 2),
        (999, 50_000, True, "integers", 2),
        (40_009, 50_000, True, "steep", 2),
        (1, 1, False, "integers", 2),
        (4095, 4095, False, "smooth", 2),
        (30_011, 4000, False, "smooth", 2),
        (70_001, 900, False, "smooth", 2),
        (200_003, 2, False, "smooth", 2),
        (70_001, 37, False, "smooth", 2),
        (70_001, 4095, False, "integers", 2),
        (70_001, 9001, False, "steep", 2),
        (300_007, 300_007, False, "smooth", 2),
        (300_007, 300_007, False, "smooth", 1),
        (2_000_003, 90_001, False, "smooth", 2),
    ],
)
@pytest.mark.sweep
def test_padded_weights_give_the_order_that_saved_states_rely_on(
    size, length, replace, kind, order_version
):
    weights = some_weights(kind, size)
    plain = js.streams.Weighted(5, length, weights=weights, replace=replace)
    padded = jax.device_get(PaddedWeighted(5, length, weights=weights, replace=replace))
    orders = [
        with_order_version(x, order_version).batch(0, length).indices for x in (plain, padded)
    ]
    np.testing.assert_array_equal(*orders)


def test_ties_are_broken_alike_when_the_true_sizes_are_constants():
    weights = some_weights("smooth", 70_001)
    plain = js.streams.Weighted(5, weights=weights, replace=False)
    padded = PaddedWeighted(5, len(weights), weights=weights, replace=False)
    orders = [
        jax.jit(lambda key, x=x: x.prepare(0, key))(jax.random.key(0)) for x in (plain, padded)
    ]
    np.testing.assert_array_equal(orders[0], orders[1][: len(weights)])
