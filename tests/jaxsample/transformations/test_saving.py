"""Exporting functions, and carrying, exporting and checkpointing what they work on."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import scipy.sparse
from jax import export, lax

import jaxsample as js
from jaxsample._src.backend import jax_export
from tests.jaxsample.transformations.test_transforms import checked, each_call, inputs, looped
from tests.support.programs import ROOT

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]
KEY = np.uint32([0, 1])
(BATCH,) = export.symbolic_shape("batch")


def exported(function, *arguments):
    with js.checks(False):
        saved = export.export(jax.jit(function))(*arguments).serialize()
    return export.deserialize(saved).call


def batch_of(array):
    return jax.ShapeDtypeStruct((BATCH, *array.shape[1:]), array.dtype)


def assert_same(found, expected):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            *map(plain, pair), rtol=1e-5, atol=0 if pair[0].dtype != "f4" else 1e-6
        )


@each_call
def test_export_under_vmap_with_a_symbolic_batch(name):
    keys, rows = inputs()
    call = exported(jax.vmap(checked(name)), batch_of(keys), batch_of(rows))
    np.testing.assert_array_equal(call(keys[:3], rows[:3]), looped(name, keys[:3], rows[:3]))


MATRIX = np.random.default_rng(0).random((9, 9), np.float32)


def states_in(rows):
    return (rows[:, 0] * 9).astype(np.int32)


def chain():
    return js.MarkovChain.from_matrix(MATRIX)


def estimates(rows):
    subset, draws = (f(KEY, 3, weights=rows) for f in (js.without_replacement, js.with_replacement))
    support = js.whole_support(logits=rows)
    return subset, draws, support, js.estimators.unordered_set(subset, subset.values)


def replay(rows):
    tree = js.SumTree.empty(2000).update(states_in(rows), rows[:, 1])
    drawn = tree.sample(KEY, len_of(rows)) + tree.sample(KEY, len_of(rows), stratified=True)
    return tree, tree.importance_weights(drawn // 2, 0.5, "buffer")


def windows(rows):
    segments = js.sample_segments(KEY, [3, 6], len_of(rows), 2)
    return segments, js.gather_segments(MATRIX, [3, 6], segments)


def len_of(rows):
    return rows.shape[0]


OVER_A_BATCH_AXIS = {
    "categorical": lambda rows: js.categorical(
        KEY, logits=rows, sample_shape=2, where=rows[:, 0] > 0.5
    ),
    "table": lambda rows: js.AliasTable.build(weights=rows).sample(KEY, 2),
    "number of draws": lambda rows: [
        js.categorical(KEY, weights=MATRIX, sample_shape=len_of(rows)),
        js.choice(KEY, 9, (len_of(rows),)),
        js.choice(KEY, 9, len_of(rows), False),
        js.choice(KEY, rows, 2),
    ],
    "shuffles": lambda rows: [
        js.permutation(KEY, rows),
        js.permutation(KEY, rows, 1, independent=True),
        js.permuted(KEY, 9, states_in(rows)),
    ],
    "resample": lambda rows: js.resample(KEY, 5, weights=rows),
    "estimates": estimates,
    "joint": lambda rows: js.joint_without_replacement(KEY, 2, bernoulli_logits=rows[:, :3]),
    "chains": lambda rows: [
        js.transition(KEY, MATRIX, states_in(rows)),
        chain().step(KEY, states_in(rows)),
        chain().simulate(KEY, states_in(rows), 3),
        chain().hitting_times(KEY, states_in(rows), 2, 9),
        chain().log_prob(states_in(rows), 2),
    ],
    "replay": replay,
    "windows": windows,
}


@pytest.mark.parametrize("name", OVER_A_BATCH_AXIS)
def test_export_with_a_symbolic_batch_axis(name):
    function, rows = OVER_A_BATCH_AXIS[name], inputs()[1]
    assert_same(exported(function, batch_of(rows))(rows[:3]), jax.jit(function)(rows[:3]))


LARGE = 2**14
WEIGHTS = np.random.default_rng(0).random(LARGE, np.float32)
LABELS = np.arange(LARGE) % 7


class Reversed(js.streams.Stream):
    static = ("name",)

    def __init__(self, size):
        super().__init__(0, size)
        self.last, self.name = np.int32(size - 1), "a stream of one's own"

    def at(self, prepared, position):
        return self.last - position.low.astype(np.int32)


def learn(tree, step):
    """As in real replay, the update does not wait for what is read at its indices."""
    drawn = tree.sample(jax.random.key(step), 8)
    read = tree.importance_weights(drawn, 0.5, "buffer") + tree.get(drawn) + tree.max
    return tree.update(drawn, 1 + drawn % 3), read


def walk(chain, step):
    successors = chain.step(jax.random.key(step), jnp.arange(4))
    return chain, chain.log_prob(jnp.arange(4), successors)


def read(stream, step):
    return stream, stream.batch(step, 2)


# How to make each object, and `use(object, step) -> (object, result)`.
OBJECTS = {
    "tree": (lambda: js.SumTree.build(weights=WEIGHTS, alpha=0.6), learn),
    "table": (
        lambda: js.AliasTable.build(weights=WEIGHTS),
        lambda table, step: (table, table.sample(jax.random.key(step), 4)),
    ),
    "chain": (lambda: js.MarkovChain.from_matrix(WEIGHTS.reshape(128, 128)), walk),
    "sparse chain": (
        lambda: js.MarkovChain.from_sparse(scipy.sparse.csr_array(WEIGHTS.reshape(128, 128))),
        walk,
    ),
    "sequential": (lambda: js.streams.Sequential(99), read),
    "shuffled": (lambda: js.streams.Shuffled(3, 99), read),
    "uniform": (lambda: js.streams.Uniform(jax.random.key(3), 99), read),
    "weighted": (lambda: js.streams.Weighted(3, weights=WEIGHTS), read),
    "one epoch": (lambda: js.streams.Weighted(3, 9, weights=WEIGHTS, replace=False).epoch(2), read),
    "one shuffle": (lambda: js.streams.Shuffled(3, 99).epoch(2), read),
    "mixture": (lambda: js.streams.Mixture(3, [5, 99], [1, 2]), read),
    "balanced": (lambda: js.streams.Balanced(3, LABELS), read),
    "class batches": (lambda: js.streams.BalancedBatches(3, LABELS, 2, 2), read),
    "buckets": (
        lambda: js.streams.Bucketed(3, LABELS + 1, 20),
        lambda stream, step: (stream, stream.take(step)),
    ),
    "own stream": (lambda: Reversed(9), read),
}
each_object = pytest.mark.parametrize("name", OBJECTS)


@functools.cache
def made(name):
    make, use = OBJECTS[name]
    return make(), jax.jit(use)


def large_copies(body, state):
    loop = jax.jit(lambda state: lax.scan(body, state, jnp.arange(9)), donate_argnums=0)
    sizes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", loop.lower(state).compile().as_text())
    return [size for size in sizes if np.prod(list(map(int, size.split(",")))) >= LARGE // 8]


@each_object
def test_a_scan_carries_it_without_a_copy(name):
    state, use = made(name)
    assert not large_copies(use, state)


def test_a_tree_is_updated_in_place_under_a_cond():
    def after_a_warm_up(tree, step):
        tree = tree.update(step, tree.max)
        return lax.cond(step > 3, lambda: learn(tree, step), lambda: (tree, jnp.zeros(8)))

    tree, _ = made("tree")
    assert not large_copies(after_a_warm_up, tree)
    assert large_copies(lambda pair, step: ((learn(pair[0], step)[0], pair[0]), None), (tree, tree))


@each_object
def test_it_goes_into_and_out_of_an_exported_function(name):
    state, use = made(name)
    assert_same(exported(use, state, np.int32(0))(state, np.int32(5)), use(state, np.int32(5)))


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "step", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "step", tree)


@each_object
def test_orbax_restores_it(name, tmp_path):
    state, use = made(name)
    saved = {"state": state, "result": use(state, np.int32(5))[1]}
    restored = through_orbax(saved, tmp_path)
    assert_same(restored, saved)
    assert_same(use(restored["state"], np.int32(5))[1], saved["result"])


@each_object
def test_checkpoints_keep_their_names(name):
    """Orbax finds each array by its path, so renaming a private field would orphan checkpoints."""
    leaves = jax.tree.leaves_with_path(made(name)[0])
    expected = json.loads((ROOT / "tests/data/checkpoint_paths.json").read_text())[name]
    assert [jax.tree_util.keystr(path) for path, _ in leaves] == expected.split()


def test_exported_functions_keep_their_class_names():
    """A saved function finds each pytree class by name, so none of these may be renamed."""
    expected = (ROOT / "tests/data/exported_names.txt").read_text().split()
    assert set(expected) <= set(jax_export._times_named)


def test_orbax_restores_samples(tmp_path):
    rows = inputs()[1]
    samples = [estimates(rows), windows(rows), js.estimators.merge([1, 1, 2])]
    assert_same(through_orbax(samples, tmp_path), samples)


def test_exporting_a_check_says_how_to_turn_it_off():
    draw = jax.jit(lambda weights: js.categorical(KEY, weights=weights))
    with pytest.raises(ValueError, match=r"jaxsample.categorical.*checks\(False\)"):
        export.export(draw)(MATRIX)
