"""Prioritized replay on a ring buffer, all under `jit`, with a checkpoint halfway.

TD learning finds each state's chance to leave a random walk at its right end.
"""

import tempfile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

import jaxsample as js

STATES, CAPACITY, BATCH, WARM_UP, STEPS = 7, 2**16, 64, 200, 100_000


class Learner(NamedTuple):
    step: jax.Array
    position: jax.Array
    values: jax.Array
    ring: jax.Array  # [capacity, 2]: a state and its successor
    priorities: Any


def new_learner(priorities):
    values = jnp.zeros(STATES).at[-1].set(1)  # the two ends are terminal
    ring = jnp.zeros((priorities.size, 2), jnp.int32)
    return Learner(jnp.int32(0), jnp.int32(STATES // 2), values, ring, priorities)


def act(key, learner):
    step, position, values, ring, priorities = learner
    successor = position + jax.random.rademacher(key, (), jnp.int32)
    slot = step % len(ring)
    ring = ring.at[slot].set(jnp.stack([position, successor]))
    priorities = priorities.update(slot, jnp.where(step == 0, 1, priorities.max))
    position = jnp.where(successor % (STATES - 1) == 0, STATES // 2, successor)
    return Learner(step + 1, position, values, ring, priorities)


def learn(key, learner):
    _, _, values, ring, priorities = learner
    slots = priorities.sample(key, BATCH)
    states, successors = ring[slots].T
    errors = values[successors] - values[states]
    corrections = priorities.importance_weights(slots, beta=1.0, over="buffer")
    values = values.at[states].add(0.1 / BATCH * corrections * errors)
    return learner._replace(values=values, priorities=priorities.update(slots, abs(errors) + 0.01))


@jax.jit(static_argnames="steps")
def train(key, learner, steps):
    def one_step(learner, _):
        act_key, learn_key = jax.random.split(jax.random.fold_in(key, learner.step))
        learner = act(act_key, learner)
        is_warm = learner.step >= WARM_UP
        return jax.lax.cond(is_warm, lambda: learn(learn_key, learner), lambda: learner), None

    return jax.lax.scan(one_step, learner, length=steps)[0]


if __name__ == "__main__":
    key, fresh = jax.random.key(0), new_learner(js.SumTree.empty(CAPACITY, alpha=0.6))
    halfway = train(key, fresh, STEPS // 2)
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/halfway", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(f"{folder}/halfway", fresh)
    resumed, unbroken = train(key, restored, STEPS // 2), train(key, fresh, STEPS)
    is_same = jax.tree.all(jax.tree.map(jnp.array_equal, resumed, unbroken))
    print(f"The resumed run equals the unbroken one: {is_same}")
    print(f"Largest error: {abs(resumed.values - jnp.linspace(0, 1, STATES)).max():.3f}")
