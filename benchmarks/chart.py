"""One bar for each job: its speed-up over the fastest alternative."""

from matplotlib.figure import Figure

from benchmarks.harness import Result, as_speed_up

FASTER, SLOWER = "#2a7f62", "#c0392b"


def plot(results: list[Result], path: str) -> None:
    compared = sorted((r for r in results if r.peers), key=lambda r: -r.ratios()[1])
    if not compared:
        raise SystemExit("no chart: none of these jobs' peers is installed")
    ratios = [result.ratios()[1] for result in compared]
    figure = Figure(figsize=(9, 1 + 0.42 * len(compared)), layout="constrained")
    axes = figure.subplots()
    places = range(len(compared))
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.62, left=1, color=colours)
    axes.bar_label(bars, [as_speed_up(ratio) for ratio in ratios], padding=3)
    for place, result in enumerate(compared):
        beside = {"xy": (0, place), "xycoords": axes.get_yaxis_transform(), "ha": "right"}
        beside["textcoords"] = "offset points"
        axes.annotate(result.name, xytext=(-6, 1), **beside)
        axes.annotate(f"vs {result.fastest}", xytext=(-6, -10), size=9, color="0.4", **beside)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 3, max(*ratios, 1) * 3), yticks=[])
    axes.set_xlabel("Speed-up over the fastest alternative\n(below 1x, jaxsample is slower)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.margins(y=0.02)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
