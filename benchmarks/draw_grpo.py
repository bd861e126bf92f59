"""Draws the reward of examples/grpo.py, and some of its steps, as in docs/weights.md.

mpirpc run -n 4 --trace trace.json examples/grpo.py --log > log.txt
python benchmarks/draw_grpo.py log.txt trace.json docs/grpo.png
"""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

STEPS_SHOWN = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("log", "trace", "picture"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    above, below = figure.subplots(2, height_ratios=(3, 2))

    points = re.findall(r"step (\d+) reward (\S+)", options.log.read_text())
    above.plot([int(step) for step, _ in points], [float(reward) for _, reward in points])
    above.set(xlabel="step", ylabel="mean reward", ylim=(0, 1))
    above.grid(alpha=0.3)

    events = json.loads(options.trace.read_text())["traceEvents"]
    names = {"rollouts": "making rollouts", "fetch": "fetch", "publish": "publish"}
    spans = [(e, e["name"].rpartition(".")[2]) for e in events if e.get("cat") == "handler"]
    steps = sorted(e["ts"] for e, name in spans if name == "publish" and e["pid"] == 0)
    start, end = steps[len(steps) // 2], steps[len(steps) // 2 + STEPS_SHOWN]
    for at, wanted in enumerate(names):
        for event in (event for event, name in spans if name == wanted):
            left = (event["ts"] - start) / 1000
            below.barh(event["pid"], event["dur"] / 1000, 0.6, left, color=f"C{at}")
    ranks = sorted({event["pid"] for event, _ in spans})
    roles = ["trainer" if rank < len(ranks) // 2 else "generator" for rank in ranks]
    below.set_yticks(
        ranks, [f"{role}, rank {rank}" for role, rank in zip(roles, ranks, strict=True)]
    )
    below.set(xlabel="milliseconds", xlim=(0, (end - start) / 1000))
    below.invert_yaxis()
    patches = [Patch(color=f"C{at}", label=label) for at, label in enumerate(names.values())]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(names))
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
