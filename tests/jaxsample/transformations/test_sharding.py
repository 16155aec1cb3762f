"""Several devices: the same results as on one, and no large array on the move."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsample as js
from jaxsample._src.backend.top_k import top_k
from tests.jaxsample.transformations.calls import CALLS, SIZE
from tests.support.oracles import normalise, ordered_probabilities, sequence_codes
from tests.support.programs import run_code
from tests.support.stats import assert_follows

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]
KEY = np.uint32([0, 7])
rng = np.random.default_rng(0)
ROWS, MATRIX = rng.random((512, 600), np.float32), rng.random((30, 30), np.float32)
STATES, KEYS = (
    rng.integers(30, size=512, dtype=np.int32),
    rng.integers(2**32, size=(512, 2), dtype=np.uint32),
)
each_mode = pytest.mark.parametrize(
    "mode", [AxisType.Auto, AxisType.Explicit], ids=lambda m: m.name
)


def mesh_of(mode, shape=(4,)):
    return jax.make_mesh(
        shape, ("x", "y")[: len(shape)], (mode,) * len(shape), devices=jax.devices("cpu")[:4]
    )


def run_sharded(function, array, mesh, spec):
    """The result, and the most elements that any one collective moves."""
    with jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
        array = jax.device_put(array, NamedSharding(mesh, spec))
        compiled = jax.jit(function).lower(array).compile()
        result = jax.device_get(compiled(array))
    moves = re.findall(r" = (.*?) (?:all-\S+|collective-\S+|reduce-scatter)\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(moves))
    return result, max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)


def estimate(weights):
    subset = js.without_replacement(KEY, 3, weights=weights)
    return subset.values, js.estimators.unordered_set(subset, subset.values)


BATCHED = {
    "categorical": (lambda w: js.categorical(KEY, logits=w, sample_shape=3), ROWS),
    "table": (lambda w: js.AliasTable.build(weights=w).sample(KEY, 3), ROWS),
    "estimator": (estimate, ROWS),
    "joint": (
        lambda w: js.joint_without_replacement(KEY, 2, bernoulli_logits=w[:, :3]).values,
        ROWS,
    ),
    "resample": (lambda w: js.resample(KEY, 9, weights=w), ROWS),
    "many states": (lambda x: js.transition(KEY, MATRIX, x), STATES),
    "few states": (lambda x: js.transition(KEY, ROWS.T, x), STATES),
    "chains": (lambda x: js.MarkovChain.from_matrix(MATRIX).simulate(KEY, x, 512) + x, STATES),
    "positions": (lambda x: js.permuted(KEY, 999, x), STATES),
    "keys": (jax.vmap(lambda key: js.choice(key, ROWS[1], 3, False, ROWS[0])), KEYS),
    "many distinct": (
        jax.vmap(lambda w: js.choice(KEY, 2**14, 2**12, False, w)),
        np.float32(np.random.default_rng(1).pareto(1.1, (4, 2**14))),
    ),
    "many distinct, by key": (
        jax.vmap(lambda key: js.choice(key, 2**14, 2**12, False, np.arange(2**14))),
        KEYS[:4],
    ),
    "shared weights": (jax.vmap(lambda key: js.categorical(key, weights=ROWS[0])), KEYS),
    "beams": (
        jax.vmap(
            lambda key: (
                js.stochastic_beam_search(key, 2, lambda s, t, i: (s, s), MATRIX[0], 2).values
            )
        ),
        KEYS,
    ),
    "ranks": (
        jax.vmap(
            lambda r: js.streams.Shuffled(0, 10**6).batch(3, 8, num_replicas=30, rank=r).indices
        ),
        STATES,
    ),
}


@each_mode
@pytest.mark.parametrize("name", BATCHED)
def test_sharded_batches_exchange_only_scalars(name, mode):
    function, array = BATCHED[name]
    result, moved = run_sharded(function, array, mesh_of(mode), P("x"))
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, 1e-6), result, jax.jit(function)(array)
    )
    assert moved == 1


def test_top_k_of_sharded_rows_keeps_ties_in_order():
    scores = np.where(ROWS > 0.99, np.round(ROWS, 3), -np.inf).astype(np.float32)
    best, moved = run_sharded(
        jax.vmap(lambda row: top_k(row, 7)), scores, mesh_of(AxisType.Auto), P("x")
    )
    np.testing.assert_array_equal(best, np.argsort(-scores, stable=True)[:, :7])
    assert moved == 1


def spread_out(values, filler):
    """Five items among 40,004, on three of four shards."""
    row = np.full(40_004, filler, np.float32)
    row[PLACES] = values
    return row


PLACES, WEIGHTS = [3, 9000, 10_001, 20_001, 40_003], np.float32([1, 2, 4, 2, 3])


def split_call(mode, function):
    """The call as each kind of mesh needs it."""
    if mode == "manual":
        mesh = mesh_of(AxisType.Auto)
        return mesh, jax.shard_map(
            lambda x: function(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P()
        )
    return mesh_of(mode), lambda x: function(x, "x" if mode == AxisType.Auto else None)


each_kind = pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit, "manual"], ids=str)


@each_kind
def test_sharded_categories_with_replacement(mode):
    mesh, call = split_call(
        mode, lambda w, axis: js.categorical(KEY, weights=w, sample_shape=8000, axis_name=axis)
    )
    draws, moved = run_sharded(call, spread_out(WEIGHTS * 1e-40, 0), mesh, P("x"))
    assert_follows(draws, spread_out(WEIGHTS, 0))
    assert moved == 8000


@each_kind
def test_sharded_categories_without_replacement(mode):
    def total(logits, axis):
        subset = js.without_replacement(KEY, 3, logits=logits, axis_name=axis)
        return subset.log_probs.sum(), subset

    mesh, call = split_call(mode, total)
    logits = spread_out(np.log(WEIGHTS), -np.inf)
    (gradient, subset), moved = run_sharded(jax.grad(call, has_aux=True), logits, mesh, P("x"))
    p = normalise(logits=logits)
    np.testing.assert_allclose(np.exp(subset.log_probs), p[subset.values], rtol=1e-5)
    np.testing.assert_allclose(np.exp(subset.log_rest), 1 - p[subset.values].sum(), rtol=1e-5)
    np.testing.assert_allclose(
        gradient, np.bincount(subset.values, minlength=len(p)) - 3 * p, atol=1e-6
    )
    assert moved == 4 * (3 + 1)


@pytest.mark.parametrize("depth", [0, -1e9])
def test_the_order_across_shards_is_exact(depth):
    weights = np.float32([1, 0, 2, 3, 0, 0, 1, 1]) if depth == 0 else np.ones(8)
    logits = np.tile(np.float32(np.log(weights.clip(1e-45)) + depth), (30_000, 1))
    logits[:, weights == 0], logits[:, 1] = -np.inf, 100
    weights[1] = 0
    mesh = mesh_of(AxisType.Explicit, (2, 2))
    values, _ = run_sharded(
        lambda x: js.without_replacement(KEY, 3, logits=x).values, logits, mesh, P("y", "x")
    )
    assert (values[:, 0] == 1).all()
    assert_follows(sequence_codes(values[:, 1:], 8), ordered_probabilities(weights, 2))


def test_integer_logits_on_different_shards_keep_their_differences():
    mesh, call = split_call(
        "manual", lambda x, axis: js.categorical(KEY, logits=x, sample_shape=20_000, axis_name=axis)
    )
    draws, _ = run_sharded(call, np.int32([0, 1, 2, 1]) + 2**30, mesh, P("x"))
    assert_follows(draws, np.exp([0, 1, 2, 1]))


def test_an_eager_call_sees_that_categories_are_sharded():
    weights = jax.device_put(
        spread_out([1, 0, -1, 0, 0], 0), NamedSharding(mesh_of(AxisType.Auto), P("x"))
    )
    with pytest.raises(ValueError, match="negative at index 10001"):
        js.categorical(KEY, weights=weights)
    assert js.categorical(KEY, weights=weights.clip(0)) == 3
    assert sorted(js.choice(KEY, len(weights), 2, False, abs(weights)).tolist()) == [3, 10_001]


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_bad_value_on_one_shard_raises_and_hangs_no_collective(is_cached, tmp_path):
    # In a process of its own, because XLA aborts one whose collective never completes.
    printed = run_code(
        """
        import jax, numpy as np, jaxsample as js
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        def draw(weights):
            return js.categorical(jax.random.key(0), weights=weights).sum()
        def summed(weights):
            return jax.lax.psum(draw(weights), "x")
        for mode in AxisType.Auto, AxisType.Explicit:
          mesh = jax.make_mesh((4,), ("x",), (mode,))
          mapped = jax.shard_map(summed, mesh=mesh, in_specs=P("x"), out_specs=P())
          rows = jax.device_put(np.float32([[1, 1]] * 7 + [[1, -1]]), NamedSharding(mesh, P("x")))
          def shared(rows):  # every lane reads the same bad weights
            return jax.vmap(lambda row: row[0] + draw(rows.min(0)))(rows).sum()
          for call in mapped, draw, lambda rows: jax.vmap(draw)(rows).sum(), shared:
            try:
                jax.jit(call)(rows).block_until_ready()
            except (ValueError, jax.errors.JaxRuntimeError) as error:
                print("a weight is negative" in str(error))
        """,
        JAX_NUM_CPU_DEVICES="4",
        JAX_PLATFORMS="cpu",
        **{"JAX_COMPILATION_CACHE_DIR": str(tmp_path)} if is_cached else {},
    )
    assert printed.split() == ["True"] * 8


STREAM_CALLS = {
    "streams": lambda key, w, check: [
        stream.batch(jnp.int32(3), 8, endless=endless).indices
        for stream, endless in (
            (js.streams.Shuffled(key, 999), True),
            (js.streams.Uniform(key, 999), False),
            (js.streams.Weighted(key, weights=w, replace=False, check=check), False),
            (js.streams.Balanced(key, [0, 1, 1]), False),
            (js.streams.BalancedBatches(key, [0, 1, 1], 2, 2), False),
        )
    ],
    "buckets": lambda key, w, check: js.streams.Bucketed(key, [1, 2, 9], 9).take(0),
}


def lowered(function, platform, *arguments):
    module = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
    # JAX 0.12 exports a loop beside each cumsum, for runtimes that lack the native operation.
    module = re.sub(r"(?s)func.func private @chlo.scan.impl.*?\n  }", "", module)
    return re.sub(r"#loc.*", "", module)


@pytest.mark.parametrize("name", CALLS | STREAM_CALLS)
def test_lowering_for_accelerators(name):
    call = functools.partial((CALLS | STREAM_CALLS)[name], check=False)
    for platform in "cuda", "tpu":
        module = lowered(call, platform, KEY, np.ones(SIZE, np.float32))
        assert "callback" not in module
        assert "dot_general" not in module
        values = re.sub(r"dense<[^>]*> : tensor<[^>]*>", "", module)  # leaves out attributes
        # A GPU has unsigned 64-bit arithmetic. A TPU has no 64-bit type at all.
        wide = "(?:f|(?<!u)i)64" if platform == "cuda" else "[if]64"
        assert not re.search(f"tensor<[^>]*{wide}>", values)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_no_loop_over_items(platform):
    def calls(weights):
        order = js.choice(KEY, 10**5, 10**4, False, weights, check=False)
        return order, js.AliasTable.build(weights=weights, check=False), js.permutation(KEY, 10**5)

    assert "stablehlo.while" not in lowered(calls, platform, np.ones(10**5, np.float32))


def test_a_gpu_gets_no_loop_for_division():
    def calls(weights):
        tree = js.SumTree.build(weights=weights, check=False)
        strata = tree.sample(KEY, 100, stratified=True, check=False)
        return strata, js.resample(KEY, 100, weights=weights, check=False)

    assert "stablehlo.while" not in lowered(calls, "cuda", np.ones(1000, np.float32))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_batch_of_resamplings_lowers(platform):
    def call(weights):
        return js.resample(KEY, 3, weights=weights, check=False)

    assert "tensor<2x3xi32>" in lowered(call, platform, np.ones((2, 4), np.float32))
