"""Every choice between code for a CPU and code for an accelerator.

A schedule is one way to carry out a job. The schedules of a job give the same values, or draws from
the same distribution, and differ only in speed. The table below says which schedule each platform
runs. The sizes at which a schedule takes over are in `tuning`.

To give a GPU a schedule of its own, write it beside the job's other schedules, pass it under a new
name where the job is run, and add `cuda="that_name"` to the job's line below.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxsample._src.backend.compilation import default_promotion

T = TypeVar("T")


class Job:
    """A job that has several schedules, and the name of the one that each platform runs.

    The keyword `default` covers the platforms that are not named. The methods take the schedules
    themselves, as keyword arguments under those names.

    The choice is made when a program is lowered, so one trace serves every platform.
    """

    def __init__(self, **schedule_names: str) -> None:
        self.schedule_names = schedule_names

    def run(self, *operands: Any, **schedules: Callable[..., T]) -> T:
        """Call the platform's schedule on `operands`."""
        branches = {platform: schedules[name] for platform, name in self.schedule_names.items()}
        return lax.platform_dependent(*operands, **branches)

    def batched(self, **schedules: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """Return a function of one array that runs the platform's schedule.

        Under `vmap` the schedule gets the whole batch, with the mapped axes first, so that it can
        choose its method by the true size.
        """

        @jax.custom_batching.custom_vmap
        @default_promotion()
        def run_schedule(array: Array) -> Array:
            return self.run(array, **schedules)

        run_schedule.def_vmap(lambda _size, _batched, array: (run_schedule(array), True))
        return jax.jit(run_schedule)

    def register_lowerings(self, primitive: Primitive, **rules: Callable[..., Any]) -> None:
        """Give `primitive` each platform's schedule as its lowering rule."""
        for platform, name in self.schedule_names.items():
            only_for = None if platform == "default" else platform
            mlir.register_lowering(primitive, rules[name], platform=only_for)


# XLA's CPU backend recomputes an array in every kernel that reads it, unless it is made to store
# it. Other backends choose well by themselves. Run in `buffers`.
MATERIALIZE = Job(cpu="force_store", default="leave_to_xla")

# The CPU backend copies a large array that is updated inside a `cond`, but not one that is updated
# inside a loop. Run in `buffers`.
UPDATE_IN_PLACE = Job(cpu="inside_a_loop", default="directly")

# A CPU and a GPU have 64-bit integers even when JAX's x64 mode is off. A TPU has none. Run in
# `uint32_ops`.
WORD_ARITHMETIC = Job(cpu="in_64_bits", cuda="in_64_bits", default="in_32_bits")
# A GPU stores some of Philox's rounds in memory, so it keeps them in 32 bits, and widens only the
# products. Run in `numerics.philox`.
PHILOX_ROUNDS = Job(cpu="in_64_bits", default="in_32_bits")

# On a CPU, XLA's parallel scan is slower than a plain loop. Run in `prefix_sums`.
PREFIX_SUM = Job(cpu="scalar_loop", default="cumsum")

# Most weights need no rescaling, so a CPU sums them first and looks for their maximum only if it
# must. On an accelerator, that branch would wait for the host. Run in `algorithms.folded_descent`.
FIRST_FOLD = Job(cpu="unscaled_first", default="row_max_first")

# On a CPU, XLA's sort is several times slower than a radix sort. Run in `sorting`.
SORT = Job(cpu="radix_sort", default="comparison_sort")

# On a CPU, `lax.top_k` is quick only for a small k, on at most two axes, and in rows that are not
# very short. It takes no tie breaker either. All three jobs are run in `top_k`.
TOP_K_OF_FEW = Job(cpu="row_by_row", default="xla_top_k")
TOP_K_OF_MANY = Job(cpu="filter_and_sort", default="xla_top_k")
TOP_K_WITH_TIES = Job(cpu="two_heaps", default="xla_top_k")

# Rejecting repeats needs no sort, but the length of its loop depends on the draws. An accelerator
# sorts quickly, and would wait for the host in each round. Run in `sampling.method_selection`.
MANY_DISTINCT_DRAWS = Job(cpu="reject_repeats", default="gumbel_top_k")

# With few chains, a CPU spends longer starting each step's kernels than running them. Run in
# `markov.paths`.
FEW_CHAINS = Job(cpu="one_at_a_time", default="in_lockstep")

# JAX 0.10 leaves a program with a host callback out of its persistent cache. On a CPU, a program
# can raise an error through a custom call instead. Run in `checks.traced_errors`.
CACHEABLE_ERROR = Job(cpu="failing_custom_call", default="host_callback")
