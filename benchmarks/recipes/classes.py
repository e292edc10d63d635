"""How often a classifier agrees with the class asked for: python -m benchmarks.recipes.classes"""

import argparse
from pathlib import Path

import jax
import numpy as np

import diffusion_jax as dj
from benchmarks.recipes import judges
from diffusion_jax import parallel
from diffusion_jax.generation import generate
from diffusion_jax.storage.pictures import to_pixels

SAMPLES, STEPS = 500, 16
SETTINGS = [(1.0, None), (3.0, None), (3.0, (200, 800)), (5.0, None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and test/")
    parser.add_argument("model", help="one trained on its classes")
    parser.add_argument("--output", type=Path, default=Path("runs/recipes"))
    flags = parser.parse_args()
    (folder := flags.output / flags.data.name).mkdir(parents=True, exist_ok=True)
    data, test = (dj.open_dataset(flags.data / split) for split in ("train", "test"))
    classifier, params = judges.classifier(data, folder), dj.load(flags.model)

    def agreement(pixels: np.ndarray, labels: np.ndarray) -> str:
        share = np.mean(judges.applied(classifier, pixels).argmax(1) == labels)
        distance = judges.distance(classifier[:-1], "classifier", pixels, data, folder)
        return f"{share:.1%} agree; Fréchet distance {distance:.1f}"

    print("real test images:", agreement(test.stored(slice(None)), test.labels))
    labels, plan = np.arange(SAMPLES) % len(data.classes), params.spec.plan(steps=STEPS)
    for guidance, interval in SETTINGS:
        arguments = parallel.whole_mesh(1), params, jax.random.key(0), SAMPLES, plan, 25
        batches = generate(*arguments, labels=labels, guidance=guidance, interval=interval)
        images = np.concatenate([*batches])
        print(
            f"guidance {guidance:g} on {interval or 'all'}:", agreement(to_pixels(images), labels)
        )
        rows = images[: 10 * len(data.classes)].reshape(10, -1, *data.shape).swapaxes(0, 1)
        dj.save_grid(rows, folder / f"guidance_{guidance:g}{'_interval' * bool(interval)}.png")


if __name__ == "__main__":
    main()
