"""Trains one recipe for a set time, and scores it: python -m benchmarks.recipes DATA RECIPE ..."""

import argparse
import ast
import importlib
import json
from pathlib import Path

import jax
import numpy as np

import diffusion_jax as dj
from benchmarks.recipes import judges
from benchmarks.recipes.runs import RECIPES, Run
from diffusion_jax import parallel
from diffusion_jax.cli.compilation_cache import enable_compilation_cache
from diffusion_jax.generation import generate
from diffusion_jax.storage.pictures import to_pixels

SAMPLES, SAMPLER, STEPS = 1_000, "unipc", 16


def drawn(params: dj.Params, seed: int) -> np.ndarray:
    mesh, plan = parallel.whole_mesh(1), params.spec.plan(SAMPLER, STEPS, clip=True)
    batches = generate(mesh, params, jax.random.key(seed), SAMPLES, plan, 25)
    return to_pixels(np.concatenate([*batches]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and test/")
    parser.add_argument("recipe", choices=[*RECIPES, "real"], help="real is the test images' floor")
    parser.add_argument("changes", nargs="*", metavar="FIELD=VALUE", help="Python literals")
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--snapshots", type=int, default=1, help="at the end, a half, a quarter…")
    parser.add_argument("--full", action="store_true", help="the paper's network, for a GPU")
    parser.add_argument("--output", type=Path, default=Path("runs/recipes"))
    flags = parser.parse_args()
    enable_compilation_cache()
    changes = {k: ast.literal_eval(v) for k, v in (change.split("=") for change in flags.changes)}
    run = Run(
        flags.data, flags.recipe, changes, flags.seconds, flags.seed, flags.snapshots, flags.full
    )
    folder = flags.output / (run.data.name + "_full" * run.full_size)
    folder.mkdir(parents=True, exist_ok=True)
    data = dj.open_dataset(run.data / "train")
    features = {name: judges.pretrained(name) for name in judges.PRETRAINED}
    features["classifier"] = judges.classifier(data, folder)[:-1]

    def scored(pixels: np.ndarray) -> dict[str, float]:
        return {k: judges.distance(v, k, pixels, data, folder) for k, v in features.items()}

    if run.recipe == "real":
        test = dj.open_dataset(run.data / "test")
        rows = np.argsort(test.lots)[run.seed * SAMPLES :][:SAMPLES]
        start_up, points = 0.0, [scored(test.stored(rows))]
    else:
        side = importlib.import_module(
            f"{__package__}.{'peer' if run.recipe == 'diffusers' else 'ours'}"
        )
        (start_up, snapshots), points = side.train(run, data, folder), []
        for budget, snapshot in zip(run.moments, snapshots, strict=True):
            pixels = drawn(snapshot.params, run.seed)
            when = {"budget": budget, "seconds": snapshot.seconds, "steps": snapshot.steps}
            points.append(when | scored(pixels))
        dj.save_grid(pixels[:64] / 255, folder / f"{run.name}.png")
    record = {"recipe": run.recipe, "changes": changes, "seed": run.seed, "start_up": start_up}
    (folder / f"{run.name}.json").write_text(json.dumps(record | {"points": points}))
    print(run.name, f"after {start_up:.0f} s of start-up:", *points, sep="\n  ")


if __name__ == "__main__":
    main()
