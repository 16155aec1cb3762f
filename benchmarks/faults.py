"""What each library gives on inputs that break samplers. Run `python -m benchmarks.faults`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import data

import jaxsample as js
import torch_compat as tc

KEY, DRAWS = jax.random.key(0), 10**6


def as_tensor(values):
    if values.dtype == jnp.bfloat16:
        return torch.tensor(np.float32(values)).bfloat16()
    return torch.tensor(values)


def numpy_choice(weights, count, replace):
    weights = np.float64(weights)
    return np.random.default_rng(0).choice(len(weights), count, replace, weights / weights.sum())


def weighted(weights, summary, count=DRAWS, replace=True):
    return (
        lambda: summary(np.asarray(js.choice(KEY, len(weights), count, replace, weights))),
        lambda: summary(torch.multinomial(as_tensor(weights), count, replace).numpy()),
        lambda: summary(
            np.asarray(
                jax.random.choice(KEY, len(weights), (count,), replace, jnp.asarray(weights))
            )
        ),
        lambda: summary(numpy_choice(weights, count, replace)),
    )


def one_a_row(logits, summary, count):
    """Single draws, as a language model makes them."""

    def over_keys(draw):
        return np.asarray(jax.lax.map(draw, jax.random.split(KEY, count), batch_size=100))

    def with_torch():
        rows = as_tensor(logits).softmax(-1).expand(100, -1)
        return torch.cat([torch.multinomial(rows, 1) for _ in range(count // 100)]).numpy()

    return (
        lambda: summary(over_keys(lambda key: js.categorical(key, logits=logits))),
        lambda: summary(with_torch()),
        lambda: summary(over_keys(lambda key: jax.random.categorical(key, logits))),
        lambda: summary(numpy_choice(np.exp(np.float64(logits)), count, True)),
    )


def share(condition):
    return lambda draws: f"{100 * condition(draws).mean():.3g}%"


def count(condition):
    return lambda draws: str(condition(draws).sum())


def shares(draws):
    return "/".join(f"{100 * part:.0f}" for part in np.bincount(draws) / len(draws)) + "%"


def listed(draws):
    return str(draws.tolist())


def with_both(sampler_case):
    return lambda: sampler_case(tc), lambda: sampler_case(data), None, None


def repeats_order(module):
    shard = tc.RandomSampler(range(99), seed=0).shard(2, 0)
    sampler = shard if module is tc else module.DistributedSampler(range(99), 2, 0)
    return "same" if list(sampler) == list(sampler) else "new"


def seeds_collide(module):
    first, second = (module.DistributedSampler(range(99), 1, 0, seed=seed) for seed in (1, 0))
    second.set_epoch(1)
    return "same" if list(first) == list(second) else "unrelated"


def cases():
    rng, f32 = np.random.default_rng(0), np.float32
    half = f32(rng.random(DRAWS) * (rng.random(DRAWS) < 0.5))
    tail, odd = f32(np.r_[0.99, np.full(DRAWS, 1e-8)]), share(lambda x: x % 2 == 1)
    yield "2**24 equal weights: odd indices", "50%", weighted(np.ones(2**24, f32), odd)
    yield "2**24 + 1 equal weights: odd indices", "50%", weighted(np.ones(2**24 + 1, f32), odd)
    yield (
        "0.99, then 1e6 of 1e-8: distinct tail items",
        "about 9950",
        weighted(tail, lambda x: str(len(set(x.tolist()) - {0}))),
    )
    yield (
        "Half of 1e6 weights zero: zeros drawn",
        "0",
        weighted(half, count(lambda x: half[x] == 0)),
    )
    yield "Three weights of 3e38", "33/33/33%", weighted(f32([3e38] * 3), shares)
    yield "(1, 1, 2) x 1e-40", "25/25/50%", weighted(f32([1e-40, 1e-40, 2e-40]), shares)
    yield "float64 (1, 3) x 1e-60", "25/75%", weighted(np.array([1e-60, 3e-60]), shares)
    for bad in (0.5, np.nan, 0.5), (0.8, -0.3, 0.5), (1, np.inf, 1), (0, 0, 0):
        yield f"Weights {bad}", "an error", weighted(f32(bad), listed, 2)
    yield "4 of (0, .5, 0, .5, 0)", "an error", weighted(f32([0, 0.5, 0, 0.5, 0]), listed, 4, False)
    deep, hot = f32(np.r_[0, np.full(10**5, -20)]), np.float16(np.r_[0, np.full(151_935, -np.inf)])
    yield (
        "Logit 0, 1e5 of -20: tail in 3e4 draws",
        "about 6",
        one_a_row(deep, count(lambda x: x > 0), 30_000),
    )
    yield (
        "1000 equal bfloat16 logits: first half",
        "50%",
        one_a_row(np.zeros(1000, jnp.bfloat16), share(lambda x: x < 500), 10**5),
    )
    yield "float16 one-hot: misses in 3000 draws", "0", one_a_row(hot, count(lambda x: x > 0), 3000)
    bound, low = 3 * 2**29, share(lambda x: np.asarray(x) < 2**30)
    yield (
        "Integers below 3 x 2**29: under 2**30",
        "66.7%",
        (
            lambda: low(js.choice(KEY, bound, DRAWS)),
            lambda: low(torch.randint(bound, (DRAWS,)).numpy()),
            lambda: low(jax.random.randint(KEY, (DRAWS,), 0, bound)),
            lambda: low(rng.integers(bound, size=DRAWS)),
        ),
    )
    title = "Two passes of `shard()`, or of torch's DistributedSampler, no set_epoch"
    yield title, "new", with_both(repeats_order)
    yield "Seed 1, epoch 0 and seed 0, epoch 1", "unrelated", with_both(seeds_collide)
    for name, right, tensor in (
        ("int64 2**32 + 7", "an error", torch.tensor(2**32 + 7)),
        ("A negated view of 1", "-1.0", torch.tensor(1j).conj().imag),
    ):
        yield (
            f"{name} through DLPack",
            right,
            (
                lambda tensor=tensor: tc.to_jax(tensor).item(),
                None,
                lambda tensor=tensor: jax.dlpack.from_dlpack(tensor).item(),
                None,
            ),
        )


def outcome(call):
    try:
        return "-" if call is None else str(call())
    except (ValueError, RuntimeError) as error:
        return type(error).__name__


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    torch.manual_seed(0)
    print("| Input | Right | jaxsample | torch | JAX | NumPy, in float64 |\n" + "|---" * 6 + "|")
    for name, right, calls in cases():
        print(f"| {' | '.join([name, right, *map(outcome, calls)])} |", flush=True)
