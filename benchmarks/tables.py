"""The results as Markdown tables, and putting those into the manual."""

import re
from pathlib import Path
from statistics import median

from benchmarks.runs import Summary


def as_speed_up(ratio: float) -> str:
    return (
        f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 0.995 else f"{ratio:.2f}x"
    )


def with_range(ratios: list[float]) -> str:
    """The median, and the lowest and highest if there are several."""
    if len(ratios) < 2:
        return as_speed_up(ratios[0]) if ratios else "-"
    low, high = (as_speed_up(ratio)[:-1] for ratio in (min(ratios), max(ratios)))
    return f"{as_speed_up(median(ratios))} ({low} to {high})"


def markdown(rows: list[dict[str, str]]) -> str:
    """A table whose columns are the rows' keys. A column of numbers is aligned to the right."""
    rule = [
        "--:" if all(re.match(r"[\d.-]+(x|$)", row[name]) for row in rows) else "---"
        for name in rows[0]
    ]
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [rows[0], rule, *(row.values() for row in rows)]
    )


def warm_table(summaries: list[Summary], with_256_bits: list[Summary]) -> str:
    rows = []
    for number, summary in enumerate(summaries):
        over_usual = summary.speed_ups(over_usual=True)
        row = {
            "Job": summary.case.name,
            "jaxsample, ms": f"{summary.median('seconds') * 1e3:.3g}",
            "Usual call": summary.case.usual,
            "Speed-up over it": as_speed_up(median(over_usual)) if over_usual else "-",
            "Fastest alternative": summary.fastest or "-",
            "Speed-up": with_range(summary.speed_ups()),
        }
        if with_256_bits:
            row["With 256-bit vectors"] = with_range(with_256_bits[number].speed_ups())
        row["First call, s"] = f"{summary.median('first_call'):.1f}"
        rows.append(row | {"Peak memory, MB": f"{summary.median('peak_bytes') / 1e6:.1f}"})
    absent = {name: why for summary in summaries for name, why in summary.case.absent.items()}
    return markdown(rows) + "".join(
        f"\n\nNot installed: {name} ({why})" for name, why in absent.items()
    )


def gpu_table(summaries: list[Summary]) -> str:
    def unchecked_speed_ups(summary):
        runs = (run for run in summary.runs if run.unchecked_seconds)
        return [min(run.peers.values()) / run.unchecked_seconds for run in runs]

    return markdown(
        [
            {
                "Job": summary.case.name,
                "jaxsample, ms": f"{summary.median('seconds') * 1e3:.3g}",
                "Fastest alternative": summary.fastest or "-",
                "Speed-up": with_range(summary.speed_ups()),
                "Under `jit`, unchecked": with_range(unchecked_speed_ups(summary)),
                "First call, s": f"{summary.median('first_call'):.1f}",
            }
            for summary in summaries
        ]
    )


def cold_table(summaries: list[Summary]) -> str:
    return markdown(
        [
            {
                "Job": summary.case.name,
                "jaxsample, s": f"{summary.median('seconds'):.2g}",
                "Alternative": summary.case.usual,
                "Speed-up": with_range(summary.speed_ups()),
                "Memory added, MB": f"{summary.median('peak_bytes') / 1e6:.0f}",
            }
            for summary in summaries
        ]
    )


def publish(page: Path, parts: dict[str, str]) -> None:
    """Replace the text between `<!-- name -->` and `<!-- end -->` with each named part."""
    text = page.read_text()
    for name, part in parts.items():
        before, marker, rest = text.partition(f"<!-- {name} -->")
        text = f"{before}{marker}\n\n{part}\n\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text)
