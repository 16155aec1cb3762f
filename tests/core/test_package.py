"""The package's layout, and promise 6 for the core."""

import ast

import pytest

from tests.programs import ROOT, run_code

# A module may import only from its own line or the lines above.
LAYERS = [
    "_export _mesh _models _native _two_words",
    "_checks _faults _ffi_error",
    "_bits _inputs",
    "_rows _schedule _weights _wide",
    "_reading _select _shuffle _sort _tree",
    "_race _urn",
    "_across_shards _distinct _priority_draws _priority_layers",
    "_alias _categorical _choice _permutation _resample _subsets _sum_tree",
    "_beam _frontier _markov _segments _sparse _transition _walks estimators streams",
    "__init__",
]
LAYER = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
TORCH_LAYERS = ["_bridge", "_addressing", "_reading _trainers", "_datasets _functional _samplers"]
TORCH_LAYERS += ["estimators", "__init__"]
TORCH_LAYER = {name: number for number, names in enumerate(TORCH_LAYERS) for name in names.split()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.glob("jaxsample/**/*.py")), ids=lambda path: path.name)
def test_imports_point_downwards(path):
    own = path.relative_to(ROOT).parts[1].removesuffix(".py")
    for package, *inner in imports_of(path):
        assert package not in ("torch", "torch_compat", "scipy")
        assert "_src" not in inner
        assert package != "jaxsample" or LAYER[inner[0]] <= LAYER[own]


def test_imports_point_downwards_in_torch_compat():
    paths = sorted(ROOT.glob("torch_compat/**/*.py"))
    for path in paths:
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for package, *inner in imports_of(path):
            assert package != "torch_compat" or TORCH_LAYER[inner[0]] <= TORCH_LAYER[own], path
    assert {path.relative_to(ROOT).parts[1].removesuffix(".py") for path in paths} == {*TORCH_LAYER}


def test_importing_starts_no_backend_and_calls_change_no_setting():
    printed = run_code("""
        import sys, jax
        from jax._src.xla_bridge import backends_are_initialized
        before = dict(jax.config.values)
        import jaxsample as js
        print(backends_are_initialized())
        js.categorical(jax.random.key(0), weights=[1, 2])
        print(jax.config.values == before, "torch" in sys.modules)
    """)
    assert printed.split() == ["False", "True", "False"]


def test_torch_compat_without_torch_names_the_extra():
    printed = run_code("""
        import sys
        sys.modules["torch"] = None
        try:
            import torch_compat
        except ImportError as error:
            print(error)
    """)
    assert "jaxsample[torch]" in printed


def test_the_private_cpu_client_starts_no_backend():
    """torch_compat rests on this. It is checked here so that it runs on the newest JAX too."""
    printed = run_code("""
        import os, runpy, jax, numpy as np, jaxsample as js
        from jax._src.xla_bridge import backends_are_initialized
        runtime = runpy.run_path("torch_compat/_bridge/runtime.py")
        weights = runtime["adopt"](np.float32([0, 1]), runtime["private_device"]())
        with runtime["on_private_cpu"]():
            indices = js.streams.Weighted(0, 2, weights=weights).batch(0, 2).indices
        print(*np.from_dlpack(indices), backends_are_initialized())
    """)
    assert printed.split() == ["1", "1", "False"]
