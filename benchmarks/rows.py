"""The work on which speed is promised. Names give nominal sizes, and each run draws its own."""

import collections
import warnings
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


def pareto_weights(size):
    """Skewed weights, of which a few hold much of the total."""
    return np.float32(1 + np.random.default_rng(0).pareto(1.1, size))


KINDS_OF_WEIGHTS = {"weights": random_weights, "skewed weights": pareto_weights}
ROW_SHAPES = (1, (4096, 1024), 25), (1, (64, VOCABULARY), 25), (2, (262_144, 16), 10)


def one_draw_a_row(sizes):
    for row, nominal, usual_floor in ROW_SHAPES:
        shape, rows = sizes.shape(*nominal), "{:,} rows of {:,}".format(*nominal)
        for kind, is_log in ("weights", False), ("logits", True):
            values = np.log(random_weights(*shape)) if is_log else random_weights(*shape)
            is_token = is_log and nominal[1] == VOCABULARY
            yield Case(
                f"{'Next token from' if is_token else 'One draw from each of'} {rows} {kind}",
                lambda key, values, kind=kind: js.categorical(key, **{kind: values}),
                (KEY, jnp.asarray(values)),
                {
                    "torch.multinomial": partial(peers.torch_multinomial, values, 1, False, is_log),
                    "jax.random.categorical": partial(peers.jax_categorical, values, is_log),
                    "torch cumsum + searchsorted": partial(peers.torch_search, values, 1, is_log),
                },
                usual_floor,
                2,
                row=row,
                in_chart=is_token or (nominal[0] == 4096 and not is_log),
                sizes=shape,
            )


def multinomial(sizes):
    large = [(17, nominal, 2) for _, nominal, _ in ROW_SHAPES]
    for row, nominal, floor in [*large, (32, (10,), 0.5), (32, (128, 6), 0.5)]:
        weights = random_weights(*sizes.shape(*nominal))
        others = {"torch.multinomial": partial(peers.torch_multinomial, weights, 1, False)}
        if row == 17:
            others["torch cumsum + searchsorted"] = partial(peers.torch_search, weights)
        yield Case(
            f"tc.multinomial on {' rows of '.join(f'{size:,}' for size in nominal)} weights",
            tc.multinomial,
            (tensor(weights), 1),
            others,
            None,
            floor,
            is_traceable=False,
            row=row,
            in_chart=nominal[-1] in (10, VOCABULARY),
            sizes=weights.shape,
        )


def markov(sizes):
    size, chains = sizes.shape(1000, 10**5)
    matrix, states = (
        random_weights(size, size),
        np.random.default_rng(0).integers(size, size=chains),
    )

    yield Case(
        "One step of 100,000 Markov chains with 1,000 states",
        js.transition,
        (KEY, jnp.asarray(matrix), jnp.asarray(states)),
        {
            "torch.multinomial(P[x], 1)": partial(peers.torch_transition, matrix, states),
            "quantecon": partial(peers.quantecon_chain, matrix, states, 1, False),
        },
        100,
        2,
        row=3,
        in_chart=True,
        sizes=(chains, size),
    )
    for row, name, nominal_size, stickiness, floor in (
        (4, "1,000 steps of 10,000 Markov chains", 16, 0, 2),
        (4, "1,000 steps of 10,000 Markov chains", 1000, 0, 5),
        (5, "A million steps of one Markov chain", 16, 0, 2),
        (5, "A million steps of one Markov chain", 1000, 0, 2),
        (5, "A million steps of one sticky Markov chain", 37, 27, 1),
    ):
        size = sizes.near(nominal_size)
        chains, steps = sizes.shape(10**4, 1000) if row == 4 else (1, sizes.near(MILLION))
        square = random_weights(size, size) + stickiness * size * np.eye(size, dtype=np.float32)
        start = np.arange(chains) % size
        yield Case(
            f"{name} with {nominal_size:,} states",
            lambda key, chain, start, steps=steps: chain.simulate(key, start, steps),
            (KEY, js.MarkovChain.from_matrix(square), jnp.asarray(start)),
            {"quantecon": partial(peers.quantecon_chain, square, start, steps, True)},
            None,
            floor,
            row=row,
            in_chart=bool(stickiness) or (row, nominal_size) == (4, 16),
            sizes=(steps, chains, size),
        )


def many_draws(sizes):
    for nominal, kind in (1000, "weights"), (MILLION, "weights"), (MILLION, "skewed weights"):
        weights, count = KINDS_OF_WEIGHTS[kind](sizes.near(nominal)), sizes.near(MILLION)
        yield Case(
            f"A million draws from an alias table of {nominal:,} {kind}",
            lambda key, table, count=count: table.sample(key, count),
            (KEY, js.AliasTable.build(weights=weights)),
            {
                "torch.multinomial": partial(peers.torch_multinomial, weights, count),
                "SciPy DiscreteAliasUrn": partial(peers.scipy_alias, weights, count, True),
            },
            8,
            2,
            row=6,
            in_chart=nominal == 1000,
            sizes=(count, len(weights)),
        )
    for row, nominal, usual_floor in (7, MILLION, 6), (8, 256, 4):
        size, count = sizes.near(MILLION), sizes.near(nominal)
        for kind, make in KINDS_OF_WEIGHTS.items():
            weights = make(size)
            usual = {
                "torch.multinomial": partial(peers.torch_multinomial, weights, count),
                "jax.random.choice": partial(peers.jax_choice, weights, count),
            }
            yield Case(
                f"{nominal:,} draws from a million {kind} that are used once",
                lambda key, w, count=count: js.categorical(key, weights=w, sample_shape=count),
                (KEY, jnp.asarray(weights)),
                dict(sorted(usual.items(), reverse=row == 7))
                | {"SciPy DiscreteAliasUrn": partial(peers.scipy_alias, weights, count, False)},
                usual_floor,
                2,
                row=row,
                sizes=(count, size),
            )


def without_replacement(sizes):
    for row, nominal, usual_floor in (9, 1000, 6), (10, 10**5, 2), (10, MILLION, 2):
        size = sizes.near(MILLION)
        count = size if nominal == MILLION else sizes.near(nominal)
        for kind, make in KINDS_OF_WEIGHTS.items():
            weights = make(size)
            yield Case(
                f"{nominal:,} draws without replacement from a million {kind}",
                lambda key, p, count=count: js.choice(key, len(p), count, False, p),
                (KEY, jnp.asarray(weights)),
                {
                    "torch.multinomial": partial(peers.torch_multinomial, weights, count, False),
                    "NumPy Gumbel top-k": partial(peers.numpy_race, weights, count),
                },
                usual_floor,
                2,
                row=row,
                in_chart=(nominal, kind) == (1000, "weights"),
                sizes=(count, size),
            )


def shuffles(sizes):
    for nominal in MILLION, 10 * MILLION:
        size = sizes.near(nominal)
        others = {
            "torch.randperm": lambda n=size: partial(torch.randperm, n, device=torch_device())
        }
        if nominal == MILLION:  # JAX's takes many seconds on ten times as many
            others = {"jax.random.permutation": partial(peers.jax_permutation, size)} | others
        yield Case(
            f"Shuffle {nominal:,} indices",
            lambda key, size=size: js.permutation(key, size),
            (KEY,),
            others,
            50 if nominal == MILLION else None,
            2,
            row=11,
            in_chart=nominal == MILLION,
            sizes=(size,),
        )


def exhaust(iterable):
    collections.deque(iterable, maxlen=0)


def samplers(sizes):
    warnings.filterwarnings("ignore", "this sampler keeps starting")  # one epoch is timed again
    size = sizes.near(MILLION)
    items, weights = range(size), torch.tensor(random_weights(size))
    for name, make in {
        "RandomSampler": lambda module: module.RandomSampler(items),
        "WeightedRandomSampler": lambda module: module.WeightedRandomSampler(weights, size),
        "DistributedSampler": lambda module: module.DistributedSampler(range(4 * size), 4, 0),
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
            sizes=(size,),
        )

    length = sizes.near(10**5)
    dataset = data.TensorDataset(torch.randn(length, 16), torch.arange(length))
    batches = tc.RandomSampler(dataset).batched(256, tensors=True)

    def split_by_hand():
        exhaust(data.DataLoader(dataset, None, sampler=torch.randperm(length).split(256)))

    yield Case(
        "A DataLoader epoch of 100,000 rows in tensor batches",
        exhaust,
        (data.DataLoader(dataset, None, sampler=batches),),
        {
            "torch's DataLoader": lambda: partial(exhaust, data.DataLoader(dataset, 256, True)),
            "randperm(n).split(256)": lambda: split_by_hand,
        },
        10,
        1,
        False,
        row=13,
        sizes=(length,),
    )


def replay(sizes):
    priorities, updates = random_weights(sizes.near(2**20)), random_weights(1000, 256)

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
        sizes=priorities.shape,
    )
    lengths = np.random.default_rng(0).integers(1, 1000, sizes.near(10**5))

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
            sizes=lengths.shape,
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


def whole_programs():
    """Some of the examples, beside the same programs in plain JAX."""
    from benchmarks import programs  # it needs packages that the GPU's jobs do not

    for name, (make, program_sizes) in programs.PROGRAMS.items():
        for size in program_sizes:
            ours, *others = make(size)
            names = "plain JAX", "plain JAX, by inversion"
            others = {
                name: lambda call=call: call for name, call in zip(names, others, strict=False)
            }
            yield Case(f"A program: {name.format(size)}", ours, (), others, is_traceable=False)


def cases(sizes):
    draws = one_draw_a_row, multinomial, markov, many_draws, without_replacement, shuffles
    for group in *draws, samplers, replay:
        yield from group(sizes)
    for group in gradients, overheads, whole_programs:
        yield from group()
