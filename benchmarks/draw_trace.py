"""Draws a training step from the middle of a trace, as in docs/tracing.md.

mpirpc run -n 3 --trace trace.json examples/transformer.py --steps 20
python benchmarks/draw_trace.py trace.json docs/pipeline.png
"""

import argparse
import itertools
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    events = json.loads(options.trace.read_text())["traceEvents"]
    handlers = [event for event in events if event.get("cat") == "handler"]
    handlers.sort(key=lambda event: event["ts"])
    # The optimizers' steps alternate with the rest of the work.
    phases = [list(same) for _, same in itertools.groupby(handlers, lambda e: e["name"] == "step")]
    middle = len(phases) // 4 * 2
    shown = phases[middle] + phases[middle + 1]
    start = shown[0]["ts"]
    rows = sorted({(event["pid"], event["tid"]) for event in shown})
    colours = {name: f"C{at}" for at, name in enumerate(sorted({e["name"] for e in shown}))}

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for event in shown:
        row, left = rows.index((event["pid"], event["tid"])), (event["ts"] - start) / 1e3
        colour = colours[event["name"]]
        axes.barh(
            row, event["dur"] / 1e3, left=left, color=colour, edgecolor="white", linewidth=0.3
        )
    firsts = [next(same) for _, same in itertools.groupby(enumerate(rows), lambda row: row[1][0])]
    axes.set_yticks([at for at, _ in firsts], [f"rank {row[0]}" for _, row in firsts])
    for at, _ in firsts[1:]:
        axes.axhline(at - 0.5, color="grey", linewidth=0.5)
    axes.invert_yaxis()
    axes.set(xlabel="milliseconds", title="Handlers during one training step")
    legend = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
