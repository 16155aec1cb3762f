"""Measuring the chosen cases in one or more separate runs."""

import dataclasses
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import median, median_low

from benchmarks.harness import Case, Result, measure


def is_chosen(case: Case, wanted: list[str]) -> bool:
    return not wanted or any(
        case.row == int(word) if word.isdecimal() else word.lower() in case.name.lower()
        for word in wanted
    )


def one_run(wanted: list[str], is_sweep: bool, jit: bool) -> list[Result]:
    # Importing the cases starts JAX's backend, which on a GPU reserves most of its memory.
    # A process that only waits for its runs must not do that.
    from benchmarks import rows, sweep

    results = []
    for case in (sweep if is_sweep else rows).cases():
        if is_chosen(case, wanted):
            label = f"row {case.row}, {case.name}" if case.row else case.name
            print(f"timing {label}", file=sys.stderr, flush=True)
            results.append(measure(case, jit))
    return results


def median_of(results: tuple[Result, ...]) -> Result:
    """One case's runs as one result, whose speed-ups are ratios of median times."""
    return dataclasses.replace(
        results[0],
        seconds=median(result.seconds for result in results),
        first_call=median(result.first_call for result in results),
        peak_bytes=median_low(result.peak_bytes for result in results),
        peers={name: median(r.peers[name] for r in results) for name in results[0].peers},
    )


def median_of_runs(count: int, wanted: list[str], is_sweep: bool, jit: bool) -> list[Result]:
    """Each of several runs has a new process, so that its first calls compile again."""
    if count == 1:
        return one_run(wanted, is_sweep, jit)
    runs = []
    for number in range(1, count + 1):
        print(f"run {number} of {count}", file=sys.stderr, flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(one_run, wanted, is_sweep, jit).result())
        if not runs[-1]:
            return []
    return [median_of(results) for results in zip(*runs, strict=True)]
