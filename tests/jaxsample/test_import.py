"""What importing and calling the packages leaves alone, in fresh processes."""

from tests.support.programs import run_code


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
        weights = runtime["import_dlpack"](np.float32([0, 1]), runtime["private_device"]())
        with runtime["on_private_cpu"]():
            indices = js.streams.Weighted(0, 2, weights=weights).batch(0, 2).indices
        print(*np.from_dlpack(indices), backends_are_initialized())
    """)
    assert printed.split() == ["1", "1", "False"]
