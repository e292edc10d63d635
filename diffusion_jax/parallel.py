"""Devices. This is the only module that knows how many there are."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from diffusion_jax.errors import InputError

AXIS = "batch"
WHOLE = PartitionSpec()  # every device holds all of it
SPLIT = PartitionSpec(AXIS)  # each device holds its share of the first axis


def local_mesh(count: int | None = None) -> Mesh:
    # Explicit axes, which jax.make_mesh gives, cannot index a table by timestep.
    return Mesh(np.array(jax.local_devices()[:count]), (AXIS,), (AxisType.Auto,))


def describe(mesh: Mesh) -> str:
    device = mesh.devices.flat[0]
    return f"{mesh.size} × {device.device_kind}"


def check_batch_size(mesh: Mesh, name: str, batch_size: int) -> None:
    if batch_size % mesh.size:
        raise InputError(
            f"{name} is {batch_size}, which the {mesh.size} devices do not divide; "
            f"use a multiple of {mesh.size}, such as {round_up(mesh, batch_size)}"
        )


def round_up(mesh: Mesh, count: int) -> int:
    return -(-count // mesh.size) * mesh.size


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, WHOLE)


def split(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, SPLIT)


def on_each_device(
    mesh: Mesh,
    function: Callable[..., Any],
    inputs: tuple[PartitionSpec, ...],
    outputs: PartitionSpec,
    donate: int | tuple[int, ...] = (),
) -> jax.stages.Wrapped:
    """What `jax.pmap` is built from. Unlike pmap's, its results are arrays that Orbax can save."""
    mapped = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    return jax.jit(mapped, donate_argnums=donate)
