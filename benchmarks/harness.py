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

Call = Callable[[], Any]

ROUNDS = 3
SECONDS_A_ROUND = 0.25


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


@dataclasses.dataclass
class Result:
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

    @property
    def fastest(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    def ratios(self) -> tuple[float | None, float | None]:
        times = self.peers.get(self.usual), min(self.peers.values(), default=None)
        return times[0] and times[0] / self.seconds, times[1] and times[1] / self.seconds

    def missed_floors(self) -> list[str]:
        label = f"row {self.row}, {self.name}" if self.row else self.name
        peers = self.usual, self.fastest
        return [
            f"floor missed: {label}: {ratio:.2f}x over {peer}, below {floor:g}x"
            for peer, floor, ratio in zip(peers, self.floors, self.ratios(), strict=True)
            if floor and ratio and ratio < floor
        ]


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
            time.sleep(seconds_a_round / 5)  # lets the last library's threads stop spinning
            deadline = time.perf_counter() + seconds_a_round
            while time.perf_counter() < deadline:
                times[name].append(seconds(call))
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure(case: Case, jit: bool) -> Result:
    function = jax.jit(case.function) if jit and case.is_traceable else case.function
    calls, absent = {"ours": functools.partial(function, *case.arguments)}, {}
    first_call = seconds(calls["ours"])
    for name, set_up in case.peers.items():
        try:
            calls[name] = set_up()
        except ImportError as error:
            absent[name] = str(error)
    times = medians(calls)
    floors, usual = (case.usual_floor, case.fastest_floor), next(iter(case.peers))
    ours = times.pop("ours")
    peak = peak_bytes(case)
    return Result(
        case.name, ours, first_call, peak, times, absent, floors, usual, case.row, case.in_chart
    )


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


def as_speed_up(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.1f}x"


def table(results: list[Result]) -> str:
    """In Markdown, as docs/benchmarks.md has it."""
    lines = [
        "| Job | jaxsample, ms | Usual call | Speed-up | Fastest alternative | Speed-up "
        "| First call, s | Peak memory, MB |",
        "|---|--:|---|--:|---|--:|--:|--:|",
    ]
    for result in results:
        over_usual, over_fastest = map(as_speed_up, result.ratios())
        cells = (
            *(result.name, f"{result.seconds * 1e3:.3g}"),
            *(result.usual, over_usual, result.fastest or "-", over_fastest),
            *(f"{result.first_call:.1f}", f"{result.peak_bytes / 1e6:.1f}"),
        )
        lines.append(f"| {' | '.join(cells)} |")
    absent = {name: why for result in results for name, why in result.absent.items()}
    return "\n".join(
        [*lines, *(f"\nNot installed: {name} ({why})" for name, why in absent.items())]
    )
