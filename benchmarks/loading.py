"""Times reading data beside torch's DataLoader: python -m benchmarks.loading FOLDER_OF_JPEGS

Each measurement has a process of its own, and the files are in the system's cache for all.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

ROUNDS = 3
PHOTO_SIZE, PHOTOS = (4000, 3000), 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Path, help="32×32 JPEG files, such as CIFAR-10's 50,000")
    parser.add_argument("--photos", type=Path, help="default: 12-megapixel mosaics of those")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    flags = parser.parse_args()
    files = sorted(path for path in flags.small.rglob("*") if path.is_file())

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def measure(source: Path, size: int, *peers: str) -> list[dict[str, float]]:
            """Our first start, our second and the peers, in turns so that drift hits all alike."""
            rounds, cache = [], scratch / "cache"
            for _ in range(ROUNDS):
                shutil.rmtree(cache, ignore_errors=True)
                sides = ("ours", "ours", *peers)
                rounds.append([_alone(cache, side, source, size, flags.workers) for side in sides])
            return [
                {key: statistics.median(result[key] for result in side) for key in side[0]}
                for side in zip(*rounds, strict=True)
            ]

        photos = flags.photos or _write_photos(scratch / "photos", files)
        print("| data | reader | first pass | to the first batch | batches afterwards | memory |")
        print("|---" * 6 + "|")
        for source, size in ((flags.small, 32), (photos, 256)):
            peers = ("torch", "torch with draft")[: 1 + (size > 32)]
            ours, again, *others = measure(source, size, *peers)
            label = f"{ours['count']:,.0f} files to {size}×{size}"
            print(
                f"| {label} | ours | {ours['pass']:.1f} s | {again['first']:.2f} s "
                f"| {again['rate']:,.0f}/s | {ours['megabytes']:.0f} MB |"
            )
            for peer, theirs in zip(peers, others, strict=True):
                print(
                    f"| | {peer} | {theirs['pass']:.1f} s ({theirs['pass'] / ours['pass']:.1f}×) "
                    f"| {theirs['first']:.2f} s | {theirs['count'] / theirs['pass']:,.0f}/s | |"
                )

        print("\n| data | first pass | to the first batch | batches afterwards | memory |")
        print("|---" * 5 + "|")
        for count in (len(files) // 10, len(files), len(files) * 10):
            for source in (_link(scratch / "links", files, count), _write_array(scratch, count)):
                ours, again = measure(source, 32)
                kind = "files" if source.is_dir() else "arrays"
                print(
                    f"| {count:,} {kind} | {ours['pass']:.1f} s | {again['first']:.2f} s "
                    f"| {again['rate']:,.0f}/s | {ours['megabytes']:.0f} MB |",
                    flush=True,
                )


def _alone(cache: Path, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.loading_sides", *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)})
    return json.loads(output.splitlines()[-1])


def _write_photos(folder: Path, files: list[Path]) -> Path:
    """With grain, so that a file is about as large as a phone's."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for index in range(PHOTOS):
        if index >= 10:
            shutil.copy(folder / f"{index % 10}.jpg", folder / f"{index}.jpg")
            continue
        mosaic = Image.new("RGB", (16 * 32, 12 * 32))
        for place, choice in enumerate(rng.integers(len(files), size=16 * 12)):
            mosaic.paste(Image.open(files[choice]), (place % 16 * 32, place // 16 * 32))
        pixels = np.asarray(mosaic.resize(PHOTO_SIZE, Image.Resampling.BICUBIC))
        grainy = pixels + rng.integers(-8, 9, (*pixels.shape[:2], 1), np.int16)
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(
            folder / f"{index}.jpg", quality=92
        )
    return folder


def _link(folder: Path, files: list[Path], count: int) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    for index in range(count):
        (subfolder := folder / str(index // 5000)).mkdir(parents=True, exist_ok=True)
        (subfolder / f"{index}.jpg").hardlink_to(files[index % len(files)])
    return folder


def _write_array(folder: Path, count: int) -> Path:
    path = folder / "array.npy"
    array = np.lib.format.open_memmap(path, "w+", np.float32, (count, 32, 32, 1))
    array[:] = np.random.default_rng(0).normal(size=array.shape[1:])
    array.flush()
    return path


if __name__ == "__main__":
    main()
