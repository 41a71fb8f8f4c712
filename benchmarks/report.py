"""Results as a Markdown table and a chart."""

from matplotlib.figure import Figure

from benchmarks.harness import OURS

HEADER = "| Work | sparknorm | Peer | Its time | Speed-up | Target | Limit |\n" + "|---" * 7 + "|"


def _time(result, name):
    seconds = result.median(name)
    shown = f"{seconds * 1000:.1f} ms" if seconds < 0.1 else f"{seconds:.2f} s"
    return f"{shown} ±{result.spread(name):.0%}"


def table_rows(result):
    peers = [
        name
        for name in result.seconds
        if name != OURS and (name != result.limit or name in result.targets)
    ]
    limit = f"{result.limit} {_time(result, result.limit)}" if result.limit else ""
    work = result.work + (f" ({'; '.join(result.notes)})" if result.notes else "")
    for index, name in enumerate(peers):
        ratio, target = result.ratio(name), result.targets.get(name)
        verdict = (
            "" if target is None else f"{target:.2g}x" + ("" if ratio >= target else " **missed**")
        )
        shared = (work, _time(result, OURS), limit) if index == 0 else ("", "", "")
        cells = *shared[:2], name, _time(result, name), f"{ratio:.2f}x", verdict, shared[2]
        yield "| " + " | ".join(cells) + " |"


def draw(results, path):
    bars = [
        (f"{r.work}\nagainst {name}", r.ratio(name), target)
        for r in results
        for name, target in r.targets.items()
        if name != r.limit
    ]
    labels, ratios, targets = zip(*reversed(bars), strict=True)
    figure = Figure(figsize=(10, 1 + 0.42 * len(bars)), layout="constrained")
    axes = figure.add_subplot(xlabel="speed-up: the peer's time over sparknorm's")
    colours = [
        "#2a7f62" if ratio >= target else "#d08c2f"
        for ratio, target in zip(ratios, targets, strict=True)
    ]
    axes.bar_label(
        axes.barh(labels, ratios, color=colours), fmt="%.1fx", label_type="center", color="white"
    )
    axes.scatter(targets, labels, marker="|", s=250, color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(y=0.01)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)
