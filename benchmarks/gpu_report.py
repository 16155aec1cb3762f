"""Compile calls for an H100, with no GPU present, and count what would make them slow on one.

This needs JAX's CUDA plugin, and `JAX_PLATFORMS=cpu`. The counts are a proxy, and not times.
"""

import functools
import math
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.topologies import get_topology_desc

import jaxsample as js

MILLION = 10**6
_KERNEL = re.compile(r" = (.*?) (?:fusion|custom-call|sort|copy)\(")  # captures the result's type


class Counts(NamedTuple):
    """What one compiled program holds. A loop's body and both sides of a branch count once."""

    kernels: int
    waits: int  # conditionals and loops of unknown length, each of which waits for the host
    turns: int  # of all the loops whose length is known
    result_bytes: int  # of all the kernels, even those that update an array in place
    scratch_bytes: int


@functools.cache
def on_h100() -> jax.sharding.Sharding:
    config = Path(__file__).with_name("h100.txtpb").read_text()
    (device,) = get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices
    return jax.sharding.NamedSharding(
        jax.sharding.Mesh([device], "gpu"), jax.sharding.PartitionSpec()
    )


def count(function, *arguments) -> Counts:
    """Compile `function(key, *arguments)` without checks, as a callback would need a live GPU."""
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_h100()),
        (np.zeros(2, np.uint32), *arguments),
    )
    with js.checks(False):
        program = jax.jit(function).lower(*placed).compile()
    text = program.as_text()
    # The operations inside a fusion belong to its one kernel.
    fused = set(re.findall(r" fusion\(.*?calls=%([\w.-]+)", text))
    computations = re.findall(r"(?ms)^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text)
    code = "".join(body for name, body in computations if name not in fused)
    results = _KERNEL.findall(code)
    turns = list(map(int, re.findall(r'"known_trip_count":\{"n":"(\d+)"', code)))
    return Counts(
        kernels=len(results),
        waits=code.count(" conditional(") + code.count(" while(") - len(turns),
        turns=sum(turns),
        result_bytes=sum(map(bytes_of_type, results)),
        scratch_bytes=program.memory_analysis().temp_size_in_bytes,
    )


def bytes_of_type(text: str) -> int:
    """The size of an HLO type, such as "(f32[2,3]{1,0}, pred[])"."""
    return sum(
        int(bits or 8) // 8 * math.prod(int(length) for length in shape.split(",") if length)
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", text)
    )


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def built(build, *arguments):
    """The shapes of a table, a tree or a chain."""
    return jax.eval_shape(functools.partial(build, check=False), *arguments)


def choices(count, replace):
    return [
        lambda key, p, module=module: module.choice(key, len(p), (count,), replace, p)
        for module in (js, jax.random)
    ]


def jobs():
    """For each job: our call, the nearest call in `jax.random` or None, and the arguments."""
    logits, weights, matrix = floats(64, 128_256), floats(MILLION), floats(1000, 1000)
    tree = built(lambda w, check: js.SumTree.build(weights=w, check=check), weights)
    table = built(lambda w, check: js.AliasTable.build(weights=w, check=check), weights)
    chain, states = built(js.MarkovChain.from_matrix, matrix), integers(10**4)
    return {
        "categorical, 64 x 128,256": (
            lambda key, x: js.categorical(key, logits=x),
            jax.random.categorical,
            logits,
        ),
        "256 draws from 1e6": (*choices(256, True), weights),
        "1e6 draws from 1e6": (*choices(MILLION, True), weights),
        "256 distinct of 1e6": (*choices(256, False), weights),
        "All of 1e6, by weight": (*choices(MILLION, False), weights),
        "8 distinct from each of 64 x 128,256": (
            lambda key, x: js.without_replacement(key, 8, logits=x).values,
            lambda key, x: jax.random.categorical(key, x, shape=(8, 64), replace=False),
            logits,
        ),
        "permutation of 1e6": (
            *(
                lambda key, module=module: module.permutation(key, MILLION)
                for module in (js, jax.random)
            ),
        ),
        "AliasTable.sample of 1e6": (lambda key, table: table.sample(key, MILLION), None, table),
        "SumTree.update of 256": (
            lambda _, tree, i, w: tree.update(i, w),
            None,
            tree,
            integers(256),
            floats(256),
        ),
        "SumTree.sample of 256": (lambda key, tree: tree.sample(key, 256), None, tree),
        "Stratified SumTree.sample of 256": (
            lambda key, tree: tree.sample(key, 256, stratified=True),
            None,
            tree,
        ),
        "Shuffled.batch of 256": (
            lambda key, step: js.streams.Shuffled(key, MILLION).batch(step, 256).indices,
            None,
            integers(),
        ),
        "Systematic resample of 1e6": (
            lambda key, w: js.resample(key, MILLION, weights=w),
            None,
            weights,
        ),
        "sample_segments, 256 of 1e5": (
            lambda key, lengths: js.sample_segments(key, lengths, 256, 16),
            None,
            integers(10**5),
        ),
        "transition of 1e4 states": (
            js.transition,
            lambda key, matrix, states: jax.random.categorical(key, jnp.log(matrix)[states]),
            matrix,
            states,
        ),
        "simulate, 1e4 chains x 1,000 steps": (
            lambda key, chain, states: chain.simulate(key, states, 1000),
            None,
            chain,
            states,
        ),
    }


def main() -> None:
    print(f"Compiled for an H100 by JAX {jax.__version__}.")
    print("The figures of the nearest `jax.random` call are in brackets.\n")
    print("| Job | Kernels | Waits for the host | Turns of loops | MB of results | MB of scratch |")
    print("| --- |" + " --: |" * len(Counts._fields))
    for name, (ours, peer, *arguments) in jobs().items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        sides = [count(function, *arguments) for function in (ours, peer) if function]
        cells = []
        for field, values in zip(Counts._fields, zip(*sides, strict=True), strict=True):
            first, *others = (f"{x / 1e6:.1f}" if field.endswith("bytes") else x for x in values)
            cells.append(f"{first} ({others[0]})" if others else str(first))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
