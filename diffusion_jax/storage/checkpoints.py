"""Orbax checkpoints. docs/training.md gives the format."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.sharding import Sharding
from orbax.checkpoint.checkpoint_managers import LatestN

from diffusion_jax import parallel
from diffusion_jax.config import parse
from diffusion_jax.errors import InputError, gist
from diffusion_jax.files import require_space
from diffusion_jax.model import Params, weight_shapes
from diffusion_jax.spec import Spec
from diffusion_jax.storage.records import require_version

FORMAT_VERSION = 1

Trees = Mapping[str, Any]  # named pytrees of arrays; each can be restored alone


class CheckpointWriter:
    """Saves in the background. `close` waits for the last save, and raises if it failed."""

    def __init__(self, workdir: Path, keep: int) -> None:
        self._keep, self._policy = keep, LatestN(keep)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy, cleanup_tmp_directories=True
        )
        self._folder = workdir / "checkpoints"
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(
        self, step: int, spec: Spec, about: Mapping[str, Any], trees: Trees, prune: bool = True
    ) -> None:
        self._policy.n = self._keep if prune else None
        record = {"format_version": FORMAT_VERSION, "spec": spec.stored_fields(), **about}
        arrays = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        items = ocp.args.Composite(record=ocp.args.JsonSave(record), **arrays)
        with self._saving():
            self._manager.wait_until_finished()
            # Asked first, because Orbax answers a full disk with a traceback for every array.
            require_space(self._folder, sum(leaf.nbytes for leaf in jax.tree.leaves(trees)))
            self._manager.save(step, args=items, force=True)

    def close(self) -> None:
        with self._saving():
            self._manager.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise InputError(
                f"a checkpoint could not be saved in {self._folder} ({gist(error)}); "
                "earlier ones are whole, so make room and run the same command again"
            ) from error


def read_record(checkpoint: Path) -> dict[str, Any]:
    with _reading(checkpoint):
        record = ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(checkpoint / "record")
        version = record["format_version"]
    require_version(checkpoint, version, FORMAT_VERSION)
    return record


def restore(checkpoint: Path, like: Trees, sharding: Sharding) -> Trees:
    """Trees with the shapes of `like`, whichever devices saved them."""
    targets = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), like
    )
    with _reading(checkpoint), ocp.StandardCheckpointer() as reader:
        return {name: reader.restore(checkpoint / name, tree) for name, tree in targets.items()}


def read_model(checkpoint: Path) -> Params:
    """The EMA weights, on the host."""
    spec = parse(Spec, read_record(checkpoint)["spec"], "spec")
    device = parallel.replicated(parallel.local_mesh(1))
    weights = restore(checkpoint, {"ema": weight_shapes(spec)}, device)["ema"]
    return Params(jax.device_get(weights), spec)


@contextlib.contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps some read errors in a bare Exception
        raise InputError(
            f"{checkpoint} cannot be read ({gist(error)}); "
            "if it is damaged, move it away and the one before it will be used"
        ) from error
