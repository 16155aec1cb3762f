"""`resample` in a blackjax particle filter, beside the Kalman filter's exact likelihood."""

import jax
import jax.numpy as jnp
from blackjax.smc import base as smc
from jax.scipy.stats import norm

import jaxsample as js

DECAY, NOISE, STEPS, PARTICLES = 0.9, 0.5, 100, 20_000


def resample(key, weights, count):
    return js.resample(key, count, weights=weights)


def move(key, state):
    return DECAY * state + jax.random.normal(key)


def observe(key):
    def step(state, keys):
        state = move(keys[0], state)
        return state, state + NOISE * jax.random.normal(keys[1])

    return jax.lax.scan(step, 0.0, jax.random.split(key, (STEPS, 2)))[1]


def filtered_likelihood(key, observations, resample=resample, particles=PARTICLES):
    def move_all(keys, states, _):
        return jax.vmap(move)(keys, states), None

    def step(state, inputs):
        key, observation = inputs
        state, info = smc.step(
            key, state, move_all, lambda x: norm.logpdf(observation, x, NOISE), resample
        )
        return state, info.log_likelihood_increment

    inputs = jax.random.split(key, STEPS), observations
    return jax.lax.scan(step, smc.init(jnp.zeros(particles), {}), inputs)[1].sum()


def exact_likelihood(observations):
    def step(belief, observation):
        mean, variance = DECAY * belief[0], DECAY**2 * belief[1] + 1
        gain = variance / (variance + NOISE**2)
        belief = mean + gain * (observation - mean), (1 - gain) * variance
        return belief, norm.logpdf(observation, mean, jnp.sqrt(variance + NOISE**2))

    return jax.lax.scan(step, (0.0, 0.0), observations)[1].sum()


if __name__ == "__main__":
    data_key, filter_key = jax.random.split(jax.random.key(0))
    observations = observe(data_key)
    estimate = jax.jit(filtered_likelihood)(filter_key, observations)
    print(f"Exact negative log-likelihood: {-exact_likelihood(observations):.2f}")
    print(f"Filtered negative log-likelihood: {-estimate:.2f}")
