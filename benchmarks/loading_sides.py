"""One measurement for `benchmarks.loading`. Both sides give float32 batches in [0, 1]."""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

BATCH_SIZE = 128


def ours(source: Path, size: int, workers: int) -> dict[str, float]:
    """Our import is timed."""
    peak = _watch_memory()
    started = time.perf_counter()
    import diffusion_jax as dj
    from diffusion_jax.data.batches import batch_indices

    data = dj.open_dataset(source, size, workers=workers)

    def read(first: int, steps: int) -> float:
        for step in range(first, first + steps):
            data[batch_indices(0, step, BATCH_SIZE, len(data))]
        return time.perf_counter() - started

    epoch = -(-len(data) // BATCH_SIZE)
    first, whole, later = read(0, 1), read(1, epoch - 1), read(epoch, 50)
    rate = 50 * BATCH_SIZE / (later - whole)
    return {"count": len(data), "first": first, "pass": whole, "rate": rate, "megabytes": peak[0]}


class _Files:
    """What torchvision's ImageFolder, Resize and CenterCrop do. It neither turns nor checks."""

    def __init__(self, folder: Path, size: int, draft: bool) -> None:
        self.files = sorted(str(path) for path in folder.rglob("*.*"))
        self.size, self.draft = size, draft

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        with Image.open(self.files[index]) as file:
            if self.draft:
                file.draft("RGB", (self.size, self.size))
            image = file.convert("RGB")
        if image.size != (self.size, self.size):
            image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR)
        return np.array(image)


def torch_loader(source: Path, size: int, workers: int, draft: bool) -> dict[str, float]:
    """Torch's import is not timed. Batches cross between processes as uint8, which is fastest."""
    from torch.utils.data import DataLoader

    started, times = time.perf_counter(), []
    files = _Files(source, size, draft)
    batch_size = min(BATCH_SIZE, len(files) // (10 * workers))  # so that no worker idles
    for batch in DataLoader(files, batch_size, shuffle=True, num_workers=workers):
        batch.float().div_(255)
        times.append(time.perf_counter() - started)
    return {"count": len(files), "first": times[0], "pass": times[-1]}


def _watch_memory() -> list[float]:
    """This process's peak, without mapped files, whose pages the system takes back at will."""
    peak = [0.0]

    def watch() -> None:
        while True:
            status = Path("/proc/self/status").read_text()
            peak[0] = max(peak[0], int(status.split("RssAnon:")[1].split()[0]) / 1000)
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    return peak


if __name__ == "__main__":
    side, name, *numbers = sys.argv[1:]
    size, workers = map(int, numbers)
    if side == "ours":
        print(json.dumps(ours(Path(name), size, workers)))
    else:
        print(json.dumps(torch_loader(Path(name), size, workers, draft="draft" in side)))
