"""Inputs that nothing was tuned to, through each interface, beside the usual calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
import torch_compat as tc
from benchmarks import peers
from benchmarks.harness import Case, tensor
from benchmarks.peers import KEY
from benchmarks.rows import random_weights


def both(weights, count, replace):
    own = {"torch.multinomial": partial(peers.torch_multinomial, weights, count, replace)}
    own = own if weights.shape[-1] <= 2**24 else {}
    if weights.ndim > 1:
        return own | (
            {"jax.random.categorical": partial(peers.jax_categorical, weights)}
            if count == 1
            else {}
        )
    return own | {"jax.random.choice": partial(peers.jax_choice, weights, count, replace)}


def draws(name, weights, count, replace=True, dtype=np.float32):
    def call(key, weights):
        if replace:
            return js.categorical(key, weights=weights, sample_shape=count)
        if weights.ndim > 1:
            return js.without_replacement(key, count, weights=weights)
        return js.choice(key, len(weights), count, False, weights)

    title = f"{name}: {count} {'from' if replace else 'of'} {' x '.join(map(str, weights.shape))}"
    return Case(title, call, (KEY, jnp.asarray(weights, dtype)), both(weights, count, replace))


def sizes():
    for size, count in (10, 1), (10, 1_000_003), (100_003, 1), (9_999_991, 1009), (10**8, 1009):
        yield draws("size", random_weights(size), count)
    for shape in (1_000_003, 3), (30_011, 37), (1009, 1013), (3, 1_000_003):
        yield draws("size", random_weights(*shape), 1)


def thresholds():
    """Either side of each place where one method gives way to another."""
    weights = random_weights(100_003)
    for count in 389, 397, 3001, 30_011, 300_007:
        yield draws("threshold", weights, count)
    for count in 2, 251, 257, 4093, 4099, 24_989, 25_013, 33_403, 100_003:
        yield draws("threshold", weights, count, False)
    for shape, count in ((30_011, 37), 5), ((1009, 1013), 499), ((61, 50_021), 17):
        yield draws("rows", random_weights(*shape), count, False)


def shapes_of_weights():
    size = 1_000_003
    zipf = np.float32(np.arange(1, size + 1) ** -1.1)
    shapes = {
        "flat": np.ones(size, np.float32),
        "zipf": zipf,
        "mostly zero": random_weights(size) * (np.arange(size) % 101 == 0),
        "one-hot": np.eye(1, size, 7, np.float32)[0],
        "steep": np.exp(-np.arange(size, dtype=np.float32) / 13).clip(1e-37),
    }
    for name, weights in shapes.items():
        yield draws(name, weights, 300_007)
        if name != "one-hot":
            yield draws(name, weights, 1009, False)
    yield draws("zipf", zipf, 100_003, False)
    yield draws("bfloat16", random_weights(1009, 1013), 1, dtype=jnp.bfloat16)
    with jax.enable_x64():
        yield draws("x64", np.float64(random_weights(1009, 1013)), 1, dtype=np.float64)
        yield draws("x64", np.float64(zipf), 1009, False, np.float64)


def interfaces():
    for shape in (30_011, 37), (1009, 1013):
        weights = random_weights(*shape)
        yield Case(
            f"vmap: 1 from {shape[0]} x {shape[1]}",
            jax.jit(jax.vmap(lambda key, row: js.categorical(key, weights=row))),
            (jax.random.split(KEY, shape[0]), jnp.asarray(weights)),
            both(weights, 1, True),
        )
    for shape, count, replace, dtype in (
        ((100_003,), 1, True, np.float32),
        ((1009, 1013), 1, True, np.float32),
        ((1009, 1013), 1, True, np.float64),
        ((1_000_003,), 300_007, True, np.float64),
        ((1_000_003,), 1009, False, np.float32),
    ):
        weights = random_weights(*shape).astype(dtype)
        name = f"torch: {count} {'from' if replace else 'of'} {' x '.join(map(str, shape))}"
        peer = {"torch.multinomial": partial(peers.torch_multinomial, weights, count, replace)}
        arguments = tensor(weights), count, replace
        yield Case(f"{name} {dtype.__name__}", tc.multinomial, arguments, peer, is_traceable=False)


def cases():
    for group in sizes, thresholds, shapes_of_weights, interfaces:
        yield from group()
