"""The sets that are compared: examples that are stored, and samples that a model draws."""

import dataclasses
import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, Num

from diffusion_jax.data.dataset import Dataset, Shape
from diffusion_jax.evaluation.parts import Parts, key_of
from diffusion_jax.generation import generate
from diffusion_jax.labels import Interval
from diffusion_jax.model import Params
from diffusion_jax.sampling.plans import Plan
from diffusion_jax.scaling import Scaling
from diffusion_jax.storage.pictures import to_pixels
from diffusion_jax.storage.samples import require_finite
from diffusion_jax.weights import digest

Batch = Num[np.ndarray, "batch height width channels"]  # uint8 for images
OnProgress = Callable[[float], None]  # is told how many are done

PART_SIZE, PART_SIZE_A_DEVICE = 256, 64


@dataclasses.dataclass(frozen=True)
class Stored:
    """The examples in a fixed random order, so that any first few stand for them all."""

    name: str
    data: Dataset
    limit: int | None = None

    def __len__(self) -> int:
        return len(self.chosen)

    @functools.cached_property
    def chosen(self) -> Dataset:
        return self.data.subset(np.argsort(self.data.lots, kind="stable")[: self.limit])

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def scaling(self) -> Scaling | None:
        return self.data.scaling

    @functools.cached_property
    def protocol(self) -> dict[str, Any]:
        checksum = key_of(*map(key_of, self._pieces(PART_SIZE)))
        sizes = {"count": len(self), "of": len(self.data), "unreadable": len(self.data.unreadable)}
        return {"source": self.name, **sizes, "shape": self.shape, "checksum": checksum}

    def batches(self, mesh: Mesh, parts: Parts, on_progress: OnProgress) -> Iterator[Batch]:
        return self._pieces(max(PART_SIZE, PART_SIZE_A_DEVICE * mesh.size))

    def _pieces(self, size: int) -> Iterator[Batch]:
        return (
            self.chosen.stored(slice(first, first + size)) for first in range(0, len(self), size)
        )


@dataclasses.dataclass(frozen=True)
class Drawn:
    """The samples of `--mode=sample` with the same flags."""

    params: Params
    plan: Plan
    count: int
    seed: int
    labels: Int[np.ndarray, " count"] | None = None
    guidance: float = 1.0
    interval: Interval | None = None
    batch_size: int | None = None
    labels_asked: str | None = None  # None if they are drawn

    def __len__(self) -> int:
        return self.count

    @property
    def shape(self) -> Shape:
        return self.params.spec.shape

    @property
    def scaling(self) -> Scaling | None:
        return self.params.spec.scaling

    @functools.cached_property
    def model(self) -> dict[str, Any]:
        """All that the network's output depends on."""
        spec = self.params.spec
        return {
            "weights_sha256": digest(self.params.weights),
            "dtype": spec.network.compute_dtype,
            "spec": spec.stored_fields(),
            "versions": {
                name: importlib.metadata.version(name) for name in ("diffusion-jax", "jax")
            },
            "code": _code_checksum(),
            "random_bits": jax.config.values["jax_default_prng_impl"],
        }

    @functools.cached_property
    def protocol(self) -> dict[str, Any]:
        counts = (
            None if self.labels is None else np.bincount(self.labels[: self.count] + 1)[1:].tolist()
        )
        sizes = {"count": self.count, "shape": self.shape, "class_counts": counts}
        return {"source": self.params.spec.source, **sizes, **self._method, "model": self.model}

    def batches(self, mesh: Mesh, parts: Parts, on_progress: OnProgress) -> Iterator[Batch]:
        """Those that are kept, and then new ones."""
        first = 0
        while first < self.count and (kept := parts.find(self._key(first))) is not None:
            yield kept[: self.count - first]
            first += len(kept)
        if (start := first) >= self.count:
            return
        for batch in generate(
            mesh,
            self.params,
            jax.random.key(self.seed),
            self.count,
            self.plan,
            self.batch_size,
            lambda fraction: on_progress(start + fraction * (self.count - start)),
            self.labels,
            self.guidance,
            self.interval,
            start,
        ):
            batch = require_finite(batch) if self.scaling else to_pixels(require_finite(batch))
            yield parts.keep(self._key(first), batch)
            first += len(batch)

    @functools.cached_property
    def _method(self) -> dict[str, Any]:
        sampler, levels, threshold = self.plan
        return {
            "sampler": type(sampler).__name__,
            "sampler_options": vars(sampler),
            "steps": levels.num_steps,
            "timesteps": levels.times[::-1],
            "clip": threshold and {"quantile": threshold.quantile, "limit": str(threshold.limit)},
            "guidance": self.guidance,
            "guidance_interval": self.interval,
            "labels": self.labels_asked,
            "seed": self.seed,
        }

    def _key(self, first: int) -> str:
        """Not of the count, so that a larger evaluation takes over a smaller one's samples."""
        return f"samples_{key_of(self.model, self._method)}_{first}"


Samples = Stored | Drawn


@functools.cache
def _code_checksum() -> str:
    """Of all that draws a sample, since a clone is edited while its version stays the same."""
    root = Path(inspect.getfile(Params)).parent
    patterns = "*.py", "networks/*.py", "process/*.py", "sampling/*.py", "metrics/bound.py"
    return key_of(*(path.read_bytes() for part in patterns for path in sorted(root.glob(part))))
