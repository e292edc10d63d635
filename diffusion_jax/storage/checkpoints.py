"""Orbax checkpoints. docs/training.md gives the format."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.sharding import Sharding
from orbax.checkpoint.checkpoint_managers import LatestN

from diffusion_jax import parallel
from diffusion_jax.config import parse
from diffusion_jax.errors import InputError
from diffusion_jax.files import local_path, require_space
from diffusion_jax.model import Params, init_params
from diffusion_jax.networks.unet import ComputeDtype
from diffusion_jax.spec import Spec

FORMAT_VERSION = 1

Trees = Mapping[str, Any]  # named pytrees of arrays; each can be restored alone


def is_checkpoint(path: Path) -> bool:
    return (path / "record" / "metadata").is_file()


def latest_checkpoint(workdir: Path) -> Path | None:
    """A save in progress, or cut short, has a suffix on its name, so it is not found."""
    whole = [path for path in workdir.glob("checkpoints/*") if path.name.isdecimal()]
    return max(whole, key=lambda path: int(path.name), default=None)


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
        record = {"format_version": FORMAT_VERSION, "spec": dataclasses.asdict(spec), **about}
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
                f"a checkpoint could not be saved in {self._folder} ({_gist(error)}); "
                "earlier ones are whole, so make room and run the same command again"
            ) from error


def read_record(checkpoint: Path) -> dict[str, Any]:
    with _reading(checkpoint):
        record = ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(checkpoint / "record")
        version = record["format_version"]
    if version != FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} has format version {version}, and this diffusion_jax reads version "
            f"{FORMAT_VERSION}; upgrade diffusion_jax"
        )
    return record


def restore(checkpoint: Path, like: Trees, sharding: Sharding) -> Trees:
    """Trees with the shapes of `like`, whichever devices saved them."""
    targets = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), like
    )
    with _reading(checkpoint), ocp.StandardCheckpointer() as reader:
        return {name: reader.restore(checkpoint / name, tree) for name, tree in targets.items()}


def load(source: str | os.PathLike[str], dtype: ComputeDtype | None = None) -> Params:
    """The EMA weights of a workdir's newest checkpoint, or of one `checkpoints/<step>` folder.

    `dtype` overrides the one that the network computes in.
    """
    path = local_path(source)
    checkpoint = path if is_checkpoint(path) else latest_checkpoint(path)
    if checkpoint is None:
        raise InputError(f"{source} holds no checkpoint; check the path, or train there first")
    fields = read_record(checkpoint)["spec"]
    if dtype is not None:
        fields["network"]["dtype"] = dtype
    spec = parse(Spec, fields, "spec")
    like = jax.eval_shape(lambda: init_params(spec, jax.random.key(0)).weights)
    device = parallel.replicated(parallel.local_mesh(1))
    weights = restore(checkpoint, {"ema": like}, device)["ema"]
    # Orbax pins arrays to their device. Like fresh ones, these should go wherever they are used.
    return Params(jax.device_put(jax.device_get(weights)), spec)


@contextlib.contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps some read errors in a bare Exception
        raise InputError(
            f"{checkpoint} cannot be read ({_gist(error)}); "
            "if it is damaged, move it away and the one before it will be used"
        ) from error


def _gist(error: Exception) -> str:
    """TensorStore follows its message with pages of context in square brackets."""
    return str(error).strip().split("\n")[0].split(" [")[0]
