"""Orbax checkpoints. docs/training.md gives the format.

Every host holds the whole state. So one writes it and each reads it, and none waits for another.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from diffusion_jax.config import parse
from diffusion_jax.errors import InputError, gist
from diffusion_jax.files import require_space
from diffusion_jax.model import Params, weight_shapes
from diffusion_jax.places import Place
from diffusion_jax.spec import Spec
from diffusion_jax.storage import checkpoint_folders
from diffusion_jax.storage.records import require_version

FORMAT_VERSION = 3

Trees = Mapping[str, Any]  # named pytrees of host arrays; each can be restored alone


class Damaged(InputError):
    def __init__(self, checkpoint: object, cause: str) -> None:
        super().__init__(
            f"{checkpoint} cannot be read ({cause}); "
            "if it is damaged, move it away and the one before it will be used"
        )
        self.cause = cause


def write(workdir: Place, step: int, spec: Spec, about: Mapping[str, Any], trees: Trees) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "spec": spec.stored_fields(),
        "crc32": {name: _checksum(tree) for name, tree in trees.items()},
        **about,
    }
    record["record_crc32"] = _record_checksum(record)
    if str(step) in {place.name for place in checkpoint_folders.whole_checkpoints(workdir)}:
        raise InputError(f"another run has saved step {step:,} in {workdir}; stop one of the two")
    try:
        with checkpoint_folders.changing(workdir, str(step)) as checkpoint:
            # Asked first, because Orbax answers a full disk with a traceback for every array.
            require_space(checkpoint.local.parent, sum(x.nbytes for x in jax.tree.leaves(trees)))
            checkpoint.local.mkdir()
            _save(ocp.JsonCheckpointHandler, checkpoint.local / "record", ocp.args.JsonSave(record))
            for name, tree in trees.items():
                _save(
                    ocp.StandardCheckpointHandler,
                    checkpoint.local / name,
                    ocp.args.StandardSave(tree),
                )
            checkpoint.publish()
            checkpoint.release()
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        with contextlib.suppress(OSError, InputError):
            checkpoint_folders.clear_unfinished(workdir)
        raise InputError(
            f"a checkpoint could not be saved in {workdir} ({gist(error)}); "
            "earlier ones are whole, so make room or mend that, and run the same command again"
        ) from error


def read_record(checkpoint: Place) -> dict[str, Any]:
    path = (checkpoint / "record").fetch()
    with _reading(checkpoint), _checkpointer(ocp.JsonCheckpointHandler) as reader:
        record = reader.restore(path)
        version = record["format_version"]
    require_version(checkpoint, version, FORMAT_VERSION)
    # Version 1 has no checksums.
    if version > 1 and record.pop("record_crc32", None) != _record_checksum(record):
        raise Damaged(checkpoint, "its record has changed since it was saved")
    return record


def restore(checkpoint: Place, record: Mapping[str, Any], like: Trees) -> Trees:
    """Trees with the shapes of `like`, on the host, whichever devices saved them."""
    trees = {}
    for name, shapes in like.items():
        path = (checkpoint / name).fetch()
        target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
        with _reading(checkpoint), _checkpointer(ocp.StandardCheckpointHandler) as reader:
            trees[name] = reader.restore(path, args=ocp.args.StandardRestore(target))
            if jax.tree.map(np.shape, trees[name]) != jax.tree.map(np.shape, target):
                raise ValueError(f"{name} is not of the network that the record describes")
            if "crc32" in record and record["crc32"][name] != _checksum(trees[name]):
                raise ValueError(f"{name} has changed since it was saved")
        (checkpoint / name).release()
    return trees


def read_model(checkpoint: Place) -> Params:
    """The EMA weights, on the host."""
    record = read_record(checkpoint)
    spec = parse(Spec, record["spec"], "spec")
    return Params(restore(checkpoint, record, {"ema": weight_shapes(spec)})["ema"], spec)


def _save(handler: type, path: Path, item: ocp.args.CheckpointArgs) -> None:
    with _checkpointer(handler) as writer:
        writer.save(path, args=item)


def _checkpointer(handler: type) -> ocp.Checkpointer:
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    return ocp.Checkpointer(handler(multiprocessing_options=alone), multiprocessing_options=alone)


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _checksum(tree: Any) -> int:
    """The sum of the leaves' CRCs, which does not depend on their order."""
    return sum(zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def _reading(checkpoint: Place) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Orbax wraps some read errors in a bare Exception
        raise Damaged(checkpoint, gist(error)) from error
