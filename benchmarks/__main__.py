"""Time jaxsample beside its peers, on whichever device JAX has, and print the ratios."""

import argparse
import sys

import jax
import torch

from benchmarks import harness, rows, sweep


def is_chosen(name: str, wanted: list[str]) -> bool:
    return not wanted or any(name.split()[0] == w if w.isdigit() else w in name for w in wanted)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="row numbers, or parts of case names")
    parser.add_argument("--sweep", action="store_true", help="time the untuned inputs instead")
    parser.add_argument("--jit", action="store_true", help="wrap our calls in jax.jit")
    parser.add_argument("--chart", metavar="PNG", help="also plot the speed-ups")
    options = parser.parse_args()

    results = []
    for case in (sweep if options.sweep else rows).cases():
        if is_chosen(case.name, options.names):
            print(f"timing {case.name}", file=sys.stderr, flush=True)
            results.append(harness.measure(case, options.jit))
    if not results:
        parser.error(f"no case matches {' '.join(options.names)}")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, torch {torch.__version__}\n")
    print(harness.table(results))
    if options.chart:
        from benchmarks.chart import plot

        plot(results, options.chart)


main()
