"""Plots the runs so far, and prints them: python -m benchmarks.recipes.curves [FOLDER] [PNG]"""

import collections
import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

CURVES: dict[str, tuple[str, dict[str, float]]] = {
    "diffusers' recipe": ("diffusers", {}),
    "the paper's loss, Adam": ("paper", {}),
    "the same, batch 8": ("paper", {"train.batch_size": 8, "train.learning_rate": 2e-3}),
    "fast": ("fast", {}),
}


def draw(axes: Axes, folder: Path) -> None:
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    for colour, (label, recipe) in enumerate(CURVES.items()):
        by_budget = collections.defaultdict(list)  # a point for each seed
        runs = [r["points"] for r in records if (r["recipe"], r["changes"]) == recipe]
        if not runs:
            continue
        # A shorter run's rate has fallen where a longer one's has not, so they share no curve.
        longest = max(points[-1]["budget"] for points in runs)
        for points in runs:
            for point in points * (points[-1]["budget"] == longest):
                by_budget[point["budget"]].append((point["seconds"], point["dinov2"]))
        groups = [np.array(by_budget[budget]) for budget in sorted(by_budget)]
        axes.plot(*np.transpose([g.mean(0) for g in groups]), f"C{colour}", label=label)
        for group in groups:
            axes.plot(*group.T, f"C{colour}.")
            print(folder.name, label, *(f"{s:.0f} s: {d:.0f}" for s, d in group), sep="  ")
    if floors := [r["points"][0]["dinov2"] for r in records if r["recipe"] == "real"]:
        floor = np.mean(floors)
        axes.axhline(floor, color="grey", linestyle=":", label=f"real images: {floor:.0f}")
    axes.set(title=folder.name, xscale="log", xlabel="seconds of training", ylim=0)
    axes.set(ylabel="Fréchet distance, DINOv2")
    axes.legend(fontsize="small")


def main(output: str = "runs/recipes", picture: str = "recipes.png") -> None:
    folders = sorted(Path(output).iterdir())
    figure = Figure(figsize=(4.5 * len(folders), 3.6), layout="constrained")
    for axes, folder in zip(
        figure.subplots(1, len(folders), squeeze=False)[0], folders, strict=True
    ):
        draw(axes, folder)
    figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
