"""Measuring the chosen cases in separate runs, each with its own process and its own sizes."""

import dataclasses
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from unittest import mock

from benchmarks.harness import Result, measure
from benchmarks.sizes import Sizes

WITH_256_BIT_VECTORS = {
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
    "ATEN_CPU_CAPABILITY": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
}


@dataclasses.dataclass
class Summary:
    """One case in all its runs. The runs differ in size, so each ratio is taken within its run."""

    runs: list[Result]

    @property
    def case(self) -> Result:
        return self.runs[0]

    def median(self, field: str) -> float:
        return median(getattr(run, field) for run in self.runs)

    def speed_ups(self, over_usual: bool = False) -> list[float]:
        ratios = (run.ratios()[0 if over_usual else 1] for run in self.runs)
        return [ratio for ratio in ratios if ratio]

    @property
    def fastest(self) -> str | None:
        """The fastest peer in the run that has the median speed-up."""
        ordered = sorted(self.runs, key=lambda run: run.ratios()[1] or 0)
        return ordered[len(ordered) // 2].fastest

    def missed_floors(self) -> list[str]:
        speed_ups = self.speed_ups(over_usual=True), self.speed_ups()
        peers = self.case.usual, self.fastest
        return [
            f"floor missed: {label(self.case)}: {median(ratios):.2f}x over {peer}, below {floor:g}x"
            for peer, floor, ratios in zip(peers, self.case.floors, speed_ups, strict=True)
            if floor and ratios and median(ratios) < floor
        ]


def label(case) -> str:
    return f"row {case.row}, {case.name}" if case.row else case.name


def is_chosen(case, wanted: list[str]) -> bool:
    return not wanted or any(
        case.row == int(word) if word.isdecimal() else word.lower() in case.name.lower()
        for word in wanted
    )


def in_new_process(function, *arguments, environment=None):
    """Call a function in a process that has compiled nothing."""
    with (
        mock.patch.dict(os.environ, environment or {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(function, *arguments).result()


def summarise(runs: list[list[Result]]) -> list[Summary]:
    return [Summary(list(results)) for results in zip(*runs, strict=True)]


def warm_run(seed: int, wanted: list[str], suite: str, jit: bool) -> list[Result]:
    # Importing the cases starts JAX's backend, which on a GPU reserves most of its memory.
    # A process that only waits for its runs must not do that.
    from benchmarks import gpu_rows, rows, sweep

    results = []
    sized = gpu_rows if suite == "gpu" else rows
    for case in sweep.cases() if suite == "sweep" else sized.cases(Sizes(seed)):
        if is_chosen(case, wanted):
            results.append(measure(case, jit))
            speed_up = results[-1].ratios()[1] or float("nan")
            print(f"seed {seed}: {label(case)} {case.sizes}: {speed_up:.2f}x", file=sys.stderr)
    return results
