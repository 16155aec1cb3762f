"""One bar for each job: its speed-up over the fastest alternative."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.runs import Summary
from benchmarks.tables import as_speed_up

FASTER, SLOWER = "#2a7f62", "#c0392b"


def plot(summaries: list[Summary], path: Path) -> None:
    compared = sorted(summaries, key=lambda summary: -median(summary.speed_ups()))
    ratios = [median(summary.speed_ups()) for summary in compared]
    figure = Figure(figsize=(9, 1 + 0.42 * len(compared)), layout="constrained")
    axes = figure.subplots()
    places = range(len(compared))
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], 0.62, left=1, color=colours)
    for place, summary in enumerate(compared):
        low, high = min(summary.speed_ups()), max(summary.speed_ups())
        axes.plot([low, high], [place, place], "|-", color="black", linewidth=0.8, markersize=5)
        label = as_speed_up(ratios[place])
        axes.annotate(label, (max(high, 1), place), (5, 0), textcoords="offset points", va="center")
        beside = {"xy": (0, place), "xycoords": axes.get_yaxis_transform(), "ha": "right"}
        beside["textcoords"] = "offset points"
        axes.annotate(summary.case.name, xytext=(-6, 1), **beside)
        axes.annotate(f"vs {summary.fastest}", xytext=(-6, -10), size=9, color="0.4", **beside)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 3, max(*ratios, 1) * 3), yticks=[])
    axes.set_xlabel(
        "Speed-up over the fastest alternative\n(median and range; below 1x, ours is slower)"
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.margins(y=0.02)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
