"""Timing one piece of work, side by side with its peers."""

import dataclasses
import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

import jaxsample as js

Call = Callable[[], Any]

ROUNDS = 3
SECONDS_A_ROUND = 0.1
SECONDS_A_GPU_ROUND = 0.02
SECONDS_A_SLOW_CALL = 1.5  # a call that has had this long sits out the other rounds


@dataclasses.dataclass
class Case:
    """Our call, as `function(*arguments)`, and for each peer a function that sets up its call.

    Floors are the least speed-ups over the usual peer, which is the first, and the fastest.
    They and `row`, which chooses cases on the command line, are for developers: the table and the
    chart show neither.
    """

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    peers: dict[str, Callable[[], Call]]
    usual_floor: float | None = None
    fastest_floor: float | None = None
    is_traceable: bool = True
    row: int | None = None
    in_chart: bool = False
    sizes: tuple[int, ...] = ()  # as drawn for this run; the name has the nominal ones


@dataclasses.dataclass
class Result:
    """One case in one run."""

    name: str
    seconds: float
    first_call: float
    peak_bytes: int
    peers: dict[str, float]
    absent: dict[str, str]
    floors: tuple[float | None, float | None]
    usual: str
    row: int | None = None
    in_chart: bool = False
    unchecked_seconds: float | None = None  # measured only on a GPU, where a check waits

    @property
    def fastest(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    def ratios(self) -> tuple[float | None, float | None]:
        times = self.peers.get(self.usual), min(self.peers.values(), default=None)
        return times[0] and times[0] / self.seconds, times[1] and times[1] / self.seconds


def torch_device() -> str:
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def tensor(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values), device=torch_device())


def seconds(call: Call) -> float:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    if isinstance(result, torch.Tensor) and result.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(calls: dict[Any, Call], seconds_a_round: float = SECONDS_A_ROUND) -> dict[Any, float]:
    """Warm times. Taking turns spreads any drift in the machine's speed over all the calls."""
    for call in calls.values():
        seconds(call)
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            if sum(times[name]) > SECONDS_A_SLOW_CALL:
                continue
            time.sleep(0.03)  # lets the last library's threads stop spinning
            deadline = time.perf_counter() + seconds_a_round
            while time.perf_counter() < deadline:
                times[name].append(seconds(call))
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure(case: Case, jit: bool) -> Result:
    function = jax.jit(case.function) if jit and case.is_traceable else case.function
    calls, absent = {"ours": functools.partial(function, *case.arguments)}, {}
    first_call = seconds(calls["ours"])
    is_on_gpu = jax.default_backend() == "gpu"
    if is_on_gpu and case.is_traceable:
        with js.checks(False):
            unchecked = jax.jit(case.function).lower(*case.arguments).compile()
        calls["unchecked"] = functools.partial(unchecked, *case.arguments)
    for name, set_up in case.peers.items():
        try:
            calls[name] = set_up()
        except ImportError as error:
            absent[name] = str(error)
    times = medians(calls, SECONDS_A_GPU_ROUND if is_on_gpu else SECONDS_A_ROUND)
    floors, usual = (case.usual_floor, case.fastest_floor), next(iter(case.peers))
    ours, unchecked_seconds = times.pop("ours"), times.pop("unchecked", None)
    peak = 0 if is_on_gpu else peak_bytes(case)  # the GPU's table has no such column
    labels = floors, usual, case.row, case.in_chart
    return Result(case.name, ours, first_call, peak, times, absent, *labels, unchecked_seconds)


def planned_bytes(function: Callable[..., Any], *arguments: Any) -> int:
    """XLA's own plan for scratch and output memory."""
    plan = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return plan.temp_size_in_bytes + plan.output_size_in_bytes


def peak_bytes(case: Case) -> int:
    """Beyond the input. For the torch layer, this is Python's and NumPy's peak."""
    if case.is_traceable:
        return planned_bytes(case.function, *case.arguments)
    tracemalloc.start()
    case.function(*case.arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
