"""The work that is timed on a GPU, beside peers that run on the same card."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
import torch_compat as tc
from benchmarks import peers, rows
from benchmarks.harness import Case, tensor
from benchmarks.peers import ALPHA, KEY, BinaryTree
from benchmarks.rows import MILLION, pareto_weights, random_weights

SEARCH = "torch cumsum + searchsorted"


def many_draws(sizes):
    weights, many = pareto_weights(sizes.near(MILLION)), sizes.near(MILLION)
    table = js.AliasTable.build(weights=weights)

    def with_replacement(count):
        return {
            "torch.multinomial": partial(peers.torch_multinomial, weights, count),
            "jax.random.choice": partial(peers.jax_choice, weights, count),
            SEARCH: partial(peers.torch_search, weights, count),
        }

    yield Case(
        "A million draws from an alias table of a million weights",
        lambda key, table: table.sample(key, many),
        (KEY, table),
        with_replacement(many),
        row=6,
        sizes=(many, len(weights)),
    )
    for row, nominal in (7, MILLION), (8, 256):
        count = sizes.near(nominal)
        yield Case(
            f"{nominal:,} draws from a million weights that are used once",
            lambda key, p, count=count: js.choice(key, len(p), count, True, p),
            (KEY, jnp.asarray(weights)),
            with_replacement(count),
            row=row,
            sizes=(count, len(weights)),
        )
    for row, nominal in (9, 1000), (10, 10**5), (10, MILLION):
        count = len(weights) if nominal == MILLION else sizes.near(nominal)
        yield Case(
            f"{nominal:,} draws without replacement from a million weights",
            lambda key, p, count=count: js.choice(key, len(p), count, False, p),
            (KEY, jnp.asarray(weights)),
            {
                "torch.multinomial": partial(peers.torch_multinomial, weights, count, False),
                "jax.random.choice": partial(peers.jax_choice, weights, count, False),
            },
            row=row,
            sizes=(count, len(weights)),
        )


def multinomial(sizes):
    for row, nominal, count, replacement in (
        (17, (64, rows.VOCABULARY), 1, False),
        (17, (262_144, 16), 1, False),
        (17, (64, rows.VOCABULARY), 8, False),
        (17, (MILLION,), 10**5, True),
        (32, (10,), 1, False),
    ):
        weights = random_weights(*sizes.shape(*nominal))
        others = {
            "torch.multinomial": partial(peers.torch_multinomial, weights, count, replacement)
        }
        if replacement or count == 1:
            others[SEARCH] = partial(peers.torch_search, weights, count)
        draws = "one draw" if count == 1 else f"{count:,} {'' if replacement else 'distinct '}draws"
        yield Case(
            f"tc.multinomial, {draws} from {' rows of '.join(f'{n:,}' for n in nominal)} weights",
            tc.multinomial,
            (tensor(weights), count, replacement),
            others,
            is_traceable=False,
            row=row,
            sizes=weights.shape,
        )


def markov(sizes):
    for row, name, nominal in (
        (4, "1,000 steps of 10,000 Markov chains with 16 states", (1000, 10**4, 16)),
        (4, "1,000 steps of 10,000 Markov chains with 1,000 states", (1000, 10**4, 1000)),
        (5, "10,000 steps of one Markov chain with 16 states", (10**4, 1, 16)),
    ):
        steps, chains, size = map(sizes.near, nominal)
        matrix, start = random_weights(size, size), np.arange(chains if row == 4 else 1) % size
        yield Case(
            name,
            lambda key, chain, start, steps=steps: chain.simulate(key, start, steps),
            (KEY, js.MarkovChain.from_matrix(matrix), jnp.asarray(start)),
            {"a scan of jax.random.categorical": partial(peers.jax_chain, matrix, start, steps)},
            row=row,
            sizes=(steps, len(start), size),
        )
    size, chains = sizes.shape(1000, 10**5)
    matrix, states = random_weights(size, size), np.arange(chains) % size

    yield Case(
        "One step of 100,000 Markov chains with 1,000 states",
        js.transition,
        (KEY, jnp.asarray(matrix), jnp.asarray(states)),
        {
            "torch.multinomial(P[x], 1)": partial(peers.torch_transition, matrix, states),
            "jax.random.categorical": partial(peers.jax_chain, matrix, states, 1),
        },
        row=3,
        sizes=(chains, size),
    )


def replay(sizes):
    size = 2 ** round(np.log2(sizes.near(2**20)))  # the hand-written tree needs a power of two
    priorities, updates = jnp.asarray(random_weights(size)), jnp.asarray(random_weights(100, 256))

    @jax.jit
    def draw_and_update(key, tree):
        def step(tree, inputs):
            indices = tree.sample(inputs[0], 256)
            return tree.update(indices, inputs[1]), indices

        return jax.lax.scan(step, tree, (jax.random.split(key, len(updates)), updates))

    def by_hand():
        tree = jax.jit(BinaryTree.update)(BinaryTree.empty(size), jnp.arange(size), priorities)
        return partial(draw_and_update, KEY, tree)

    yield Case(
        "100 steps of prioritized replay on a million slots",
        draw_and_update,
        (KEY, js.SumTree.build(weights=priorities, alpha=ALPHA)),
        {"a hand-written tree": by_hand},
        row=14,
        sizes=(size,),
    )


def cases(sizes):
    for group in rows.one_draw_a_row, many_draws, rows.shuffles, markov, replay, multinomial:
        yield from group(sizes)
