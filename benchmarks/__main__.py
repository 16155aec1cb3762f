"""Time jaxsample beside its peers, on whichever device JAX has, and print the ratios."""

import argparse
import sys

import jax
import torch

from benchmarks import harness, runs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of job names, or row numbers from rows.py")
    parser.add_argument("--sweep", action="store_true", help="time the untuned inputs instead")
    parser.add_argument("--jit", action="store_true", help="wrap our calls in jax.jit")
    parser.add_argument(
        "--runs", type=int, default=1, metavar="N", help="report the median of N separate runs"
    )
    parser.add_argument("--chart", metavar="PNG", help="also plot the speed-ups")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    results = runs.median_of_runs(options.runs, options.names, options.sweep, options.jit)
    if not results:
        parser.error(f"no case matches {' '.join(options.names)}")
    setting = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, torch {torch.__version__}"
    print(setting + (f", median of {options.runs} runs" if options.runs > 1 else ""), end="\n\n")
    print(harness.table(results), flush=True)
    for result in results:
        for message in result.missed_floors():
            print(message, file=sys.stderr)
    if options.chart:
        from benchmarks.chart import plot

        # The README's selection, unless the user has made one.
        is_selected = options.names or options.sweep
        plot([result for result in results if is_selected or result.in_chart], options.chart)


main()
