"""A thousand particle filters under `vmap`, beside a hidden Markov model's exact likelihood."""

import jax
import jax.numpy as jnp

import jaxsample as js

MOVES = jnp.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]])
EMISSIONS = jnp.array([[0.9, 0.1], [0.5, 0.5], [0.1, 0.9]])
STEPS, PARTICLES, FILTERS = 30, 200, 1000

chain = js.MarkovChain.from_matrix(MOVES)
path_key, emission_key, filter_key = jax.random.split(jax.random.key(0), 3)
observations = js.transition(emission_key, EMISSIONS, chain.simulate(path_key, 0, STEPS))


def forward(belief, observation):
    joint = (belief[:, None] * MOVES).sum(0) * EMISSIONS[:, observation]
    return joint / joint.sum(), jnp.log(joint.sum())


def particle_filter(key):
    def step(particles, inputs):
        (move_key, resample_key), observation = inputs
        particles = chain.step(move_key, particles)
        weights = EMISSIONS[particles, observation]
        survivors = js.resample(resample_key, PARTICLES, weights=weights)
        return particles[survivors], jnp.log(weights.mean())

    inputs = jax.random.split(key, (STEPS, 2)), observations
    return jax.lax.scan(step, jnp.zeros(PARTICLES, jnp.int32), inputs)[1].sum()


exact = jax.lax.scan(forward, jnp.array([1.0, 0, 0]), observations)[1].sum()
estimates = jax.jit(jax.vmap(particle_filter))(jax.random.split(filter_key, FILTERS))
ratios = jnp.exp(estimates - exact)  # the likelihood itself is estimated without bias
print(f"Exact log-likelihood: {exact:.3f}")
print(f"Estimated / exact likelihood: {ratios.mean():.3f} +- {ratios.std() / FILTERS**0.5:.3f}")
