"""Whole programs, with our calls and in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from blackjax.smc import resampling
from jax import lax

import jaxsample as js
from benchmarks.peers import ALPHA, BinaryTree
from examples import blackjax_filter, gillespie, prioritized_replay

KEY = jax.random.key(0)


def birth_and_death(runs):
    def plain(key, rates, is_running):
        return jax.random.categorical(key, jnp.log(rates))

    def by_inversion(key, rates, is_running):
        return jax.random.choice(key, len(rates), p=rates)

    keys, choosers = jax.random.split(KEY, runs), (gillespie.choose_event, plain, by_inversion)
    programs = (jax.vmap(partial(gillespie.simulate, choose_event=f)) for f in choosers)
    return [partial(jax.jit(program), keys) for program in programs]


def replay(capacity):
    trees = js.SumTree.empty(capacity, alpha=ALPHA), BinaryTree.empty(capacity)
    learners = map(prioritized_replay.new_learner, trees)
    return [partial(prioritized_replay.train, KEY, learner, 3000) for learner in learners]


def particle_filter(particles):
    observations = blackjax_filter.observe(KEY)
    run = jax.jit(blackjax_filter.filtered_likelihood, static_argnums=(2, 3))
    schemes = blackjax_filter.resample, resampling.systematic
    return [partial(run, KEY, observations, scheme, particles) for scheme in schemes]


def after_top_k(rows):
    def program(draw, logits):
        values, tokens = lax.top_k(logits, 50)
        return tokens[jnp.arange(rows), draw(values)]

    logits = jax.random.normal(KEY, (rows, 50_257))
    draws = lambda x: js.categorical(KEY, logits=x), partial(jax.random.categorical, KEY)
    return [partial(jax.jit(partial(program, draw)), logits) for draw in draws]


PROGRAMS = {
    "Gillespie, {:,} runs": (birth_and_death, [300, gillespie.RUNS]),
    "prioritized replay, 3,000 steps on {:,} slots": (
        replay,
        [2**12, prioritized_replay.CAPACITY, 2**20],
    ),
    "a blackjax filter, {:,} particles": (particle_filter, [500, blackjax_filter.PARTICLES]),
    "a draw after `lax.top_k`, {} rows": (after_top_k, [16]),
}
