"""The plot of `solvers`."""

from pathlib import Path

from matplotlib.figure import Figure


def plot(errors: list[tuple[str, int, float]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for name, _, _ in errors):
        steps, rmse = zip(*(row[1:] for row in errors if row[0] == name), strict=True)
        theirs = name.startswith("diffusers")
        axes.loglog(
            steps, rmse, "o--" if theirs else "o-", label=name if theirs else f"ours, {name}"
        )
    counts, heights = sorted({steps for _, steps, _ in errors}), [0.01, 0.02, 0.05, 0.1, 0.2]
    axes.set_xticks(counts, map(str, counts))
    axes.set_yticks(heights, map(str, heights))
    axes.minorticks_off()
    axes.set(xlabel="network evaluations", ylabel="RMSE from the converged solution")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
