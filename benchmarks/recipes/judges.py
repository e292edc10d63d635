"""Features, in torch: a small classifier's and ResNet-50's to tune on, and DINOv2's to judge by."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import diffusion_jax as dj
from diffusion_jax.data.batches import batch_indices
from diffusion_jax.evaluation.parts import Parts, key_of
from diffusion_jax.metrics.dinov2 import IMAGENET_MEAN, IMAGENET_STD
from diffusion_jax.places import Place

REFERENCE = 5_000
# Each side is a fraction of the cost of 224, and still larger than the images.
PRETRAINED = {"resnet": ("microsoft/resnet-50", 64), "dinov2": ("facebook/dinov2-small", 84)}
CLASSIFIER_STEPS = 1_500

Extract = Callable[[torch.Tensor], torch.Tensor]


def distance(
    extract: Extract, name: str, pixels: np.ndarray, data: dj.Dataset, folder: Path
) -> float:
    real = data.stored(np.argsort(data.lots)[:REFERENCE])
    kept = Parts(Place(folder)).remembered(f".{key_of(name, real)}", lambda: applied(extract, real))
    return dj.frechet_distance(applied(extract, pixels), kept)


@torch.inference_mode()
def applied(network: Extract, pixels: np.ndarray) -> np.ndarray:
    return torch.cat([network(batch) for batch in _as_torch(pixels).split(50)]).numpy()


def pretrained(name: str) -> Extract:
    from transformers import AutoModel

    source, side = PRETRAINED[name]
    network = AutoModel.from_pretrained(source)
    mean, std = (torch.tensor(x)[:, None, None] for x in (IMAGENET_MEAN, IMAGENET_STD))

    def extract(images: torch.Tensor) -> torch.Tensor:
        larger = nn.functional.interpolate(images, side, mode="bicubic").clip(0, 1)
        return network((larger - mean) / std).pooler_output.flatten(1)

    return extract


def classifier(data: dj.Dataset, folder: Path) -> nn.Sequential:
    """Trained on real images alone. Without its last layer, it gives 64 features."""
    torch.manual_seed(0)
    (height, width, channels), layers = data.shape, []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
    hidden = nn.Linear(64 * (height // 8) * (width // 8), 64)
    network = nn.Sequential(
        *layers, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(64, len(data.classes))
    )
    if not (path := folder / ".classifier.pt").exists():
        optimizer = torch.optim.AdamW(network.parameters())
        rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, CLASSIFIER_STEPS)
        for step in range(CLASSIFIER_STEPS):
            rows = batch_indices(0, step, 128, len(data))
            guesses = network(_as_torch(data.stored(rows)))
            nn.functional.cross_entropy(guesses, torch.tensor(data.labels[rows]).long()).backward()
            optimizer.step(), rates.step(), optimizer.zero_grad()
        torch.save(network.state_dict(), path)
    network.load_state_dict(torch.load(path))
    return network.eval()


def _as_torch(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255
