"""Many birth-death processes under `vmap`, beside their exact mean. Most die out, at any time."""

import jax
import jax.numpy as jnp

import jaxsample as js

START, DURATION, RUNS = 5, 4.0, 20_000
RATES = jnp.array([1.0, 1.2])  # for each individual
CHANGES = jnp.array([1, -1])


def choose_event(key, rates, is_running):
    # Under vmap the loop goes on in lanes that have ended, whose rates may all be zero.
    return js.categorical(key, weights=rates, where=is_running)


def simulate(key, choose_event=choose_event):
    def is_running(state):
        _, time, count = state
        return (time < DURATION) & (count > 0)

    def react(state):
        key, time, count = state
        key, wait_key, event_key = jax.random.split(key, 3)
        rates = RATES * count
        time += jax.random.exponential(wait_key) / rates.sum()
        change = CHANGES[choose_event(event_key, rates, is_running(state))]
        return key, time, jnp.where(time < DURATION, count + change, count)

    return jax.lax.while_loop(is_running, react, (key, 0.0, START))[2]


if __name__ == "__main__":
    counts = jax.jit(jax.vmap(simulate))(jax.random.split(jax.random.key(0), RUNS))
    print(f"Died out: {(counts == 0).mean():.0%}")
    print(f"Exact mean: {START * jnp.exp(RATES @ CHANGES * DURATION):.3f}")
    print(f"Simulated mean: {counts.mean():.3f} +- {counts.std() / RUNS**0.5:.3f}")
