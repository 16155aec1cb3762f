import gc

import hypothesis
import jax
import pytest

from jaxsample._src.backend import compilation, device_schedules
from tests.support.programs import ROOT

jax.config.update("jax_num_cpu_devices", 4)
# Workers and later runs share compiled code. A program that has changed gets a new entry.
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# With a cache, checks would raise in another way than by default. That way has its own test.
device_schedules.CACHEABLE_ERROR.schedule_names["cpu"] = "host_callback"
gc.set_threshold(100_000)  # tracing makes many objects, and little garbage

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out long tests and the later cases of sweeps, and skip LLVM's optimisations",
    )


def pytest_configure(config):
    jax.config.update("jax_disable_most_optimizations", config.option.quick)


def pytest_collection_modifyitems(config, items):
    if not config.option.quick:
        return
    first_cases = {item.function: item for item in reversed(items)}

    def is_quick(item):
        is_later_case = item.get_closest_marker("sweep") and item is not first_cases[item.function]
        return not (is_later_case or item.get_closest_marker("long"))

    config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
    items[:] = filter(is_quick, items)


@pytest.fixture(autouse=True)
def forget_earlier_tests_programs():
    """Otherwise they could make the library evict one in a test that counts compilations."""
    compilation.kept_programs.clear()


@pytest.fixture(scope="module")
def quick_compiles(pytestconfig):
    """Skip LLVM's optimisations, for tests of tracing, partitioning and integer logic."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    if not pytestconfig.option.quick:
        jax.config.update("jax_disable_most_optimizations", False)
        jax.clear_caches()  # so that no other test runs on unoptimised code
