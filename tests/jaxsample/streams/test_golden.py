"""These values are released: a change that moves one is wrong."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._src.numerics import uint64
from jaxsample.streams import Shuffled, Uniform


def read(stream, epoch, first):
    """Four indices from any position of a stream of any size."""
    position = uint64.add(uint64.from_int(first), uint64.from_word(np.arange(4)))
    indices = stream.epoch(epoch).at(stream._prepare_epoch(np.uint32(epoch))[1], position)
    if isinstance(indices, uint64.Wide):
        return [uint64.to_int(uint64.Wide(*words)) for words in zip(*indices, strict=True)]
    return indices.tolist()


def permuted(size):
    return js.permuted(jax.random.key(7, impl="threefry2x32"), size, [0, 1, 2, size - 1]).tolist()


GOLDEN = {
    "permutation by swaps": (lambda: permuted(64), [23, 49, 36, 7]),
    "permutation of a small grid": (lambda: permuted(65), [52, 32, 4, 51]),
    "permutation at 2**13": (lambda: permuted(2**13), [732, 4173, 7232, 6263]),
    "permutation past 2**13": (lambda: permuted(2**13 + 1), [6913, 1851, 7586, 7308]),
    "permutation at 2**18": (lambda: permuted(2**18), [205577, 215488, 248612, 201609]),
    "permutation past 2**18": (lambda: permuted(2**18 + 1), [89891, 128701, 117307, 57650]),
    "largest permutation": (
        lambda: permuted(2**31 - 1),
        [809527980, 321903884, 1741761371, 857106649],
    ),
    "few items": (lambda: read(Shuffled(0, 10), 0, 0), [5, 2, 6, 1]),
    "a later epoch": (lambda: read(Shuffled(0, 1000), 3, 996), [577, 398, 517, 876]),
    "a wide seed": (
        lambda: read(Shuffled(2**32 + 5, 10**6), 0, 0),
        [779581, 638100, 857462, 149467],
    ),
    "a negative seed": (lambda: read(Shuffled(-1, 10**6), 0, 0), [193268, 86895, 943855, 640435]),
    "a wide size": (
        lambda: read(Shuffled(1, 2**44), 2**32 - 1, 2**43),
        [1634842148846, 5850061382407, 3413256869934, 12940316394899],
    ),
    "chained": (lambda: read(Shuffled(1, 777, 10**15), 0, 10**14), [92, 341, 682, 219]),
    "uniform": (lambda: read(Uniform(0, 1000), 1, 0), [17, 214, 520, 3]),
    "wide uniform": (
        lambda: read(Uniform(2, 10**13, 2**62), 0, 2**32 - 2),
        [8376549116862, 2195310596468, 3885580546442, 3706573845762],
    ),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", GOLDEN)
def test_golden_vectors(name, x64):
    compute, expected = GOLDEN[name]
    with jax.enable_x64(x64), jax.threefry_partitionable(not x64):
        assert compute() == expected
