"""The work on which speed is promised, named as the manual and the README's chart show it."""

import collections
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import data

import jaxsample as js
import torch_compat as tc
from benchmarks import peers
from benchmarks.harness import Case, tensor, torch_device
from benchmarks.peers import KEY

MILLION = 10**6
VOCABULARY = 50_257  # GPT-2's


def random_weights(*shape):
    return 1 - np.random.default_rng(0).random(shape, np.float32)


def one_draw_a_row():
    for row, shape, floors in (
        (1, (4096, 1024), (25, 1.5)),
        (1, (64, VOCABULARY), (25, 1.5)),
        (2, (262_144, 16), (10, 1)),
    ):
        for kind, is_log in ("weights", False), ("logits", True):
            values = np.log(random_weights(*shape)) if is_log else random_weights(*shape)
            is_token = is_log and shape[1] == VOCABULARY
            job = "Next token from" if is_token else "One draw from each of"
            yield Case(
                f"{job} {shape[0]:,} rows of {shape[1]:,} {kind}",
                lambda key, values, kind=kind: js.categorical(key, **{kind: values}),
                (KEY, jnp.asarray(values)),
                {
                    "torch.multinomial": partial(peers.torch_multinomial, values, 1, False, is_log),
                    "jax.random.categorical": partial(peers.jax_categorical, values, is_log),
                    "torch cumsum + searchsorted": partial(peers.torch_search, values, 1, is_log),
                },
                *floors,
                row=row,
                in_chart=is_token or (shape[0] == 4096 and not is_log),
            )


def markov():
    matrix, states = random_weights(1000, 1000), np.random.default_rng(0).integers(1000, size=10**5)

    def gathered_rows():
        rows, chosen = tensor(matrix), tensor(states)
        return lambda: torch.multinomial(rows[chosen], 1)

    yield Case(
        "One step of 100,000 Markov chains with 1,000 states",
        js.transition,
        (KEY, jnp.asarray(matrix), jnp.asarray(states)),
        {
            "torch.multinomial(P[x], 1)": gathered_rows,
            "quantecon": partial(peers.quantecon_chain, matrix, states, 1, False),
        },
        100,
        2,
        row=3,
        in_chart=True,
    )
    for row, chains, steps, floors in (4, 10**4, 1000, (2, 5)), (5, 1, MILLION, (1.5, 2)):
        for size, floor in zip((16, 1000), floors, strict=True):
            square, start = random_weights(size, size), states[:chains] % size
            which = "one Markov chain" if chains == 1 else f"{chains:,} Markov chains"
            yield Case(
                f"{steps:,} steps of {which} with {size:,} states",
                lambda key, chain, start, steps=steps: chain.simulate(key, start, steps),
                (KEY, js.MarkovChain.from_matrix(square), jnp.asarray(start)),
                {"quantecon": partial(peers.quantecon_chain, square, start, steps, True)},
                None,
                floor,
                row=row,
                in_chart=chains == 1 and size == 16,
            )


def many_draws():
    for size in 1000, MILLION:
        weights = random_weights(size)
        yield Case(
            f"A million draws from an alias table of {size:,} weights",
            lambda key, table: table.sample(key, MILLION),
            (KEY, js.AliasTable.build(weights=weights)),
            {
                "torch.multinomial": partial(peers.torch_multinomial, weights, MILLION),
                "SciPy DiscreteAliasUrn": partial(peers.scipy_alias, weights, MILLION, True),
            },
            8,
            2,
            row=6,
            in_chart=size == 1000,
        )
    for row, count, floors in (7, MILLION, (6, 1)), (8, 256, (4, 2)):
        usual = {
            "torch.multinomial": partial(peers.torch_multinomial, weights, count),
            "jax.random.choice": partial(peers.jax_choice, weights, count),
        }
        yield Case(
            f"{count:,} draws from a million weights that are used once",
            lambda key, w, count=count: js.categorical(key, weights=w, sample_shape=count),
            (KEY, jnp.asarray(weights)),
            dict(sorted(usual.items(), reverse=row == 7))
            | {"SciPy DiscreteAliasUrn": partial(peers.scipy_alias, weights, count, False)},
            *floors,
            row=row,
        )


def without_replacement():
    weights = random_weights(MILLION)
    for row, count, floors in (9, 1000, (6, 2)), (10, 10**5, (2, 1)), (10, MILLION, (2, 1)):
        yield Case(
            f"{count:,} weighted draws without replacement from a million items",
            lambda key, p, count=count: js.choice(key, MILLION, count, False, p),
            (KEY, jnp.asarray(weights)),
            {
                "torch.multinomial": partial(peers.torch_multinomial, weights, count, False),
                "NumPy Gumbel top-k": partial(peers.numpy_race, weights, count),
            },
            *floors,
            row=row,
            in_chart=count == 1000,
        )
    for size in MILLION, 10 * MILLION:
        yield Case(
            f"Shuffle {size:,} indices",
            lambda key, size=size: js.permutation(key, size),
            (KEY,),
            {
                "jax.random.permutation": partial(peers.jax_permutation, size),
                "torch.randperm": lambda n=size: partial(torch.randperm, n, device=torch_device()),
            },
            50,
            2,
            row=11,
            in_chart=size == MILLION,
        )


def exhaust(iterable):
    collections.deque(iterable, maxlen=0)


def samplers():
    items, weights = range(MILLION), torch.tensor(random_weights(MILLION))
    for name, make in {
        "RandomSampler": lambda module: module.RandomSampler(items),
        "WeightedRandomSampler": lambda module: module.WeightedRandomSampler(weights, MILLION),
        "DistributedSampler": lambda module: module.DistributedSampler(range(4 * MILLION), 4, 0),
        "BatchSampler": lambda module: module.BatchSampler(module.RandomSampler(items), 256, False),
    }.items():
        peer = {"torch's sampler": lambda make=make: partial(exhaust, make(data))}
        yield Case(
            f"A million indices from {name}",
            exhaust,
            (make(tc),),
            peer,
            None,
            5,
            False,
            row=12,
            in_chart=name in ("RandomSampler", "WeightedRandomSampler"),
        )

    dataset = data.TensorDataset(torch.randn(10**5, 16), torch.arange(10**5))
    batches = tc.RandomSampler(dataset).batched(256, tensors=True)
    yield Case(
        "A DataLoader epoch of 100,000 rows in tensor batches",
        exhaust,
        (data.DataLoader(dataset, None, sampler=batches),),
        {"torch's DataLoader": lambda: partial(exhaust, data.DataLoader(dataset, 256, True))},
        None,
        10,
        False,
        row=13,
    )


def replay():
    priorities, updates = random_weights(2**20), random_weights(1000, 256)

    @jax.jit
    def draw_and_update(tree, keys, updates):
        def step(tree, inputs):
            indices = tree.sample(inputs[0], 256)
            return tree.update(indices, inputs[1]), indices

        return jax.lax.scan(step, tree, (keys, updates))

    yield Case(
        "1,000 steps of prioritized replay on a million slots",
        draw_and_update,
        (js.SumTree.build(weights=priorities), jax.random.split(KEY, 1000), jnp.asarray(updates)),
        {
            "cpprb": partial(peers.cpprb_replay, priorities, updates),
            "flashbax": partial(peers.flashbax_replay, priorities, updates),
        },
        3,
        2,
        row=14,
        in_chart=True,
    )
    lengths = np.random.default_rng(0).integers(1, 1000, 10**5)

    def windows(key, lengths):
        return js.sample_segments(key, lengths, 256, 16)

    for interface, function in ("under jit", jax.jit(windows)), ("eager", windows):
        yield Case(
            f"256 windows from 100,000 episodes, {interface}",
            function,
            (KEY, jnp.asarray(lengths)),
            {"np.random.choice + randint": partial(peers.numpy_windows, lengths, 256, 16)},
            None,
            10,
            row=15,
        )


def gradients():
    for k, bits in (2, 3), (8, 7), (64, 7):
        targets = random_weights(bits)

        def surrogate(log_odds, key, k=k, targets=targets):
            subset = js.joint_without_replacement(key, k, bernoulli_logits=log_odds)
            return js.estimators.unordered_set(subset, ((subset.values - targets) ** 2).sum(-1))

        yield Case(
            f"Gradient estimate from {k} distinct samples of {bits} bits",
            jax.jit(jax.grad(surrogate)),
            (jnp.zeros(bits), KEY),
            {"Storchastic": partial(peers.storchastic_gradient, targets, k)},
            None,
            50,
            row=16,
            in_chart=k == 8,
        )


def overheads():
    """Limits, not races: a floor of 0.5x allows twice the peer's time."""
    k, logits = 16, jnp.asarray(np.random.default_rng(0).normal(0, 3, (64, 50_257)), np.float32)

    def model(logits, state, token, index):
        return logits[token % 64], state

    @jax.jit
    def plain_search(logits):
        def step(beams, _):
            totals = beams[0][:, None] + jax.nn.log_softmax(logits[beams[1] % 64])
            scores, best = jax.lax.top_k(totals.ravel(), k)
            return (scores, best % logits.shape[1]), best

        return jax.lax.scan(step, (jnp.zeros(k), jnp.arange(k)), length=20)

    yield Case(
        "20 steps of stochastic beam search, 16 beams, 50,257 tokens",
        lambda key, x: js.stochastic_beam_search(key, k, jax.tree_util.Partial(model, x), None, 20),
        (KEY, logits),
        {"a plain beam search": lambda: partial(plain_search, logits)},
        None,
        0.5,
    )
    weights = jnp.ones(8)
    yield Case(
        "One eager draw from 8 weights",
        lambda key, weights: js.categorical(key, weights=weights),
        (KEY, weights),
        {"an empty jitted call": lambda: partial(jax.jit(lambda x: x + 1), weights)},
        None,
        0.2,
    )


def losses():
    sticky = random_weights(37, 37) + 997 * np.eye(37)
    yield Case(
        "1,000,000 steps of one sticky Markov chain with 37 states",
        lambda key, chain: chain.simulate(key, 0, MILLION),
        (KEY, js.MarkovChain.from_matrix(sticky)),
        {"quantecon": partial(peers.quantecon_chain, sticky, 0, MILLION, True)},
        in_chart=True,
    )
    weights = random_weights(10)
    peer = {"torch.multinomial": partial(peers.torch_multinomial, weights)}
    arguments = tensor(weights), 1
    yield Case(
        "One draw from a tiny tensor of 10 weights",
        tc.multinomial,
        arguments,
        peer,
        is_traceable=False,
        in_chart=True,
    )


def cases():
    groups = one_draw_a_row, markov, many_draws, without_replacement, samplers, replay, gradients
    for group in *groups, losses, overheads:
        yield from group()
