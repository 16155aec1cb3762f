"""Time jaxsample beside its peers, on whichever device JAX has, and print the ratios."""

import argparse
import functools
import platform
import secrets
import sys
from pathlib import Path

import cpuinfo
import jax
import torch

from benchmarks import tables
from benchmarks.chart import plot
from benchmarks.cold import cold_run
from benchmarks.harness import torch_device
from benchmarks.runs import WITH_256_BIT_VECTORS, in_new_process, summarise, warm_run

DOCS = Path(__file__).parents[1] / "docs"


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of job names, or their row numbers")
    suite = functools.partial(
        parser.add_mutually_exclusive_group().add_argument,
        action="store_const",
        dest="suite",
        default="cpu",
    )
    suite("--sweep", const="sweep", help="time the awkward inputs instead")
    suite("--gpu", const="gpu", help="time the GPU's jobs instead, beside peers on the same card")
    parser.add_argument("--jit", action="store_true", help="wrap our calls in jax.jit")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="the number of runs")
    parser.add_argument("--seed", type=int, help="draws the first run's sizes; random by default")
    parser.add_argument("--own-vectors", action="store_true", help="skip the runs with 256 bits")
    parser.add_argument(
        "--publish", action="store_true", help="rewrite the manual's tables and chart"
    )
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    is_partial = options.names or options.suite != "cpu" or options.jit or options.own_vectors
    if options.publish and (is_partial or options.runs < 3 or options.seed is not None):
        parser.error("--publish takes at least three runs of every job, on sizes that nobody chose")
    return options


def describe_machine(seeds: range) -> str:
    processor, device = cpuinfo.get_cpu_info(), jax.devices()[0]
    family, model = processor.get("family"), processor.get("model")
    name = f"{processor['brand_raw']} (family {family}, model {model})"
    return (
        f"Measured on {processor['count']} cores of {name}, with "
        f"{torch.backends.cpu.get_cpu_capability()} vectors"
        f"{'' if device.platform == 'cpu' else f', and on {device.device_kind}'}.\n"
        f"Python {platform.python_version()}, JAX {jax.__version__}, torch {torch.__version__}. "
        f"The sizes came from the seeds {', '.join(map(str, seeds))}."
    )


def main() -> None:
    options = read_options()
    first_seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    seeds = range(first_seed, first_seed + options.runs)

    def warm_runs(environment=None):
        settings = options.names, options.suite, options.jit
        return summarise(
            [in_new_process(warm_run, seed, *settings, environment=environment) for seed in seeds]
        )

    is_on_gpu = options.suite == "gpu"
    if is_on_gpu and in_new_process(torch_device) != "cuda":
        sys.exit("--gpu needs a CUDA device, and the CUDA builds of JAX and torch")
    warm = warm_runs()
    has_wider_vectors = not is_on_gpu and torch.backends.cpu.get_cpu_capability() == "AVX512"
    narrow = (
        warm_runs(WITH_256_BIT_VECTORS)
        if warm and has_wider_vectors and not options.own_vectors
        else []
    )
    cold_seeds = seeds if options.suite == "cpu" else []
    cold = summarise([cold_run(seed, options.names) for seed in cold_seeds])
    if not (warm or cold):
        sys.exit(f"no job matches {' '.join(options.names)}")

    parts = {"machine": describe_machine(seeds)}
    if warm:
        parts["warm"] = tables.gpu_table(warm) if is_on_gpu else tables.warm_table(warm, narrow)
    if cold:
        parts["cold"] = tables.cold_table(cold)
    print(*parts.values(), sep="\n\n", flush=True)
    for summaries, suffix in (warm + cold, ""), (narrow, ", with 256-bit vectors"):
        for summary in summaries:
            for message in summary.missed_floors():
                print(message + suffix, file=sys.stderr)
    if options.publish:
        tables.publish(DOCS / "benchmarks.md", parts)
        plot([summary for summary in warm if summary.case.in_chart], DOCS / "speedups.png")


if __name__ == "__main__":
    main()
