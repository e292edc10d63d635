"""The metrics beside their torch and SciPy peers: python -m benchmarks.metrics [CASE ...]"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import unittest.mock
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import diffusion_jax as dj
from benchmarks.measure import peak_resident_bytes, random_pixels

WIDTH, ROUNDS = 2048, 3


def median_seconds(*calls: Callable[[], object]) -> list[float]:
    """They take turns, after a round to warm up."""

    def seconds(call: Callable[[], object]) -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    rounds = [[seconds(call) for call in calls] for _ in range(1 + ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def compare_features(network: Any, peer: Callable[[np.ndarray], Any]) -> str:
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    count, batches = (2048, (64, 256)) if torch.cuda.is_available() else (32, (4, 32))
    images = random_pixels((count, 32, 32, 3))

    @torch.inference_mode()
    def theirs(size: int) -> list[Any]:
        return [peer(images[first : first + size]).cpu() for first in range(0, count, size)]

    ours, *others = median_seconds(
        lambda: dj.features(network, images), lambda: theirs(batches[0]), lambda: theirs(batches[1])
    )
    best = min(others)
    return f"{count / ours:.1f} images/s against {count / best:.1f}: {best / ours:.2f}×"


def inception() -> str:
    import torch
    from pytorch_fid import inception

    with (
        unittest.mock.patch.object(inception, "load_state_dict_from_url"),
        unittest.mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        whole, peer = inception.fid_inception_v3(), inception.InceptionV3().eval()
    for layer in (*whole.modules(), *peer.modules()):
        if isinstance(layer, torch.nn.Conv2d):  # or activations fade to slow denormal numbers
            torch.nn.init.kaiming_normal_(layer.weight)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(whole.state_dict(), path := Path(folder, "inception.pth"))
        network = dj.feature_network("inception", path)
    peer = peer.to(device := torch_device(), memory_format=torch.channels_last)
    return compare_features(
        network, lambda x: peer(torch.tensor(x, device=device).permute(0, 3, 1, 2) / 255)[0]
    )


def dinov2() -> str:
    from transformers import BitImageProcessorPil, Dinov2Model

    name, square = "facebook/dinov2-small", {"height": 224, "width": 224}
    prepare = BitImageProcessorPil.from_pretrained(name, size=square, do_center_crop=False)
    peer = Dinov2Model.from_pretrained(name, attn_implementation="sdpa").to(torch_device())
    return compare_features(
        dj.feature_network("dinov2"),
        lambda x: peer(**prepare([*x], return_tensors="pt").to(peer.device)).pooler_output,
    )


def frechet() -> str:
    from pytorch_fid.fid_score import calculate_frechet_distance

    def compared(count: int) -> str:
        a, b = like_features(0, count), like_features(1, count)
        values = {}

        def theirs() -> None:
            moments = [m for x in (a, b) for m in (x.mean(0, float), np.cov(x, rowvar=False))]
            values["theirs"] = calculate_frechet_distance(*moments)

        ours, peer = median_seconds(lambda: values.update(ours=dj.frechet_distance(a, b)), theirs)
        agreement = abs(values["ours"] / values["theirs"] - 1)
        return (
            f"{count:,} each, {ours:.2f} s against {peer:.2f}: {peer / ours:.1f}× ({agreement:.0e})"
        )

    return "; ".join(map(compared, (1_000, 50_000)))


def precision_recall() -> str:
    a, b = like_features(0, 50_000), like_features(1, 50_000)
    started = time.perf_counter()
    dj.precision_recall(a, b)
    seconds = time.perf_counter() - started
    return f"{seconds:.0f} s; {peak_resident_bytes() / 1e9:.2f} GB at most, the features included"


def like_features(seed: int, count: int) -> np.ndarray:
    """Correlated and never negative, as Inception's are."""
    mixing = np.random.default_rng(9).standard_normal((256, WIDTH), np.float32) / 16
    values = np.random.default_rng(seed).standard_normal((count, 256), np.float32) @ mixing
    return np.maximum(values, 0, out=values)


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def main() -> None:
    cases = {case.__name__: case for case in (inception, dinov2, frechet, precision_recall)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; default: all")
    for name in parser.parse_args().cases or cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"{name}: {process.submit(cases[name]).result()}", flush=True)


if __name__ == "__main__":
    main()
