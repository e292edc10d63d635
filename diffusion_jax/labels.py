"""A class-conditional model's labels, by name or by number."""

import difflib
import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, Int

from diffusion_jax.data.dataset import NO_CLASS
from diffusion_jax.errors import InputError
from diffusion_jax.randomness import example_keys, fold_each
from diffusion_jax.spec import Spec

Labels = Int[Array, " batch"]
GivenLabels = str | Sequence[str | int] | Int[ArrayLike, "*batch"]
Guidance = float | Float[Array, ""]
Interval = tuple[float, float]  # of timesteps, with both ends

ADDRESS = 2**32 - 2  # in a sample's key, clear of its noise at any step


def count_labels(labels: GivenLabels | None) -> int:
    return int(np.size(labels))  # type: ignore[arg-type]


def class_numbers(spec: Spec, labels: GivenLabels | None, count: int) -> Labels | None:
    """One label stands for all `count` examples. A traced number is not checked."""
    if labels is None:
        return None
    if not spec.classes:
        raise InputError("this model has no classes, so it takes no labels")
    if isinstance(labels, jax.core.Tracer):
        numbers = jnp.atleast_1d(labels)
    else:
        given = np.array(labels, object, ndmin=1)
        by_name = {name: number for number, name in enumerate(spec.classes)}
        flat = [
            _number_of(spec, by_name.get(x, x) if isinstance(x, str) else x) for x in given.flat
        ]
        numbers = jnp.asarray(np.array(flat, np.int32).reshape(given.shape))
    if numbers.shape not in ((1,), (count,)) or not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise InputError(f"labels must be one class or {count}, not {jax.typeof(numbers)}")
    return jnp.broadcast_to(numbers, count).astype(jnp.int32)


@jax.jit(static_argnames=("spec", "count"))
def draw_labels(spec: Spec, rng: Array, count: int) -> Labels | None:
    """In the training data's proportions. Label i depends on `rng` and i."""
    if not spec.classes:
        return None
    keys = fold_each(example_keys(rng, jnp.arange(count)), np.uint32(ADDRESS))
    shares = np.divide(spec.class_counts, sum(spec.class_counts))
    return jax.vmap(lambda key: jax.random.choice(key, len(shares), p=shares))(keys)


class Steering(NamedTuple):
    """Classifier-free guidance (Ho and Salimans 2022; on an interval, Kynkäänniemi et al. 2024)."""

    extra: Guidance  # the guidance, less 1
    interval: Interval | None


def steering_of(
    spec: Spec, labels: GivenLabels | None, guidance: Guidance, interval: Interval | None
) -> Steering | None:
    """None where guidance is 1, which needs no second evaluation."""
    if interval is not None:
        last, ends = spec.diffusion.steps - 1, np.array(interval, object)
        numbers = ends.shape == (2,) and all(isinstance(end, Real) for end in ends)
        if not numbers or not 0 <= ends[0] <= ends[1] <= last + 1 or 0 < ends[1] <= 1:
            raise InputError(
                f"guidance_interval must be two timesteps from 0 to {last}, the lower first, "
                f"not {interval!r}"
            )
        interval = float(ends[0]), float(ends[1])
    if not isinstance(guidance, jax.core.Tracer):
        if not isinstance(np.asarray(guidance)[()], Real) or not math.isfinite(guidance):
            raise InputError(f"guidance must be a finite number, not {guidance!r}")
        if guidance == 1:
            return None
    if labels is None:
        raise InputError("guidance needs labels, and a model with classes")
    return Steering(guidance - 1, interval)


def _number_of(spec: Spec, label: object) -> int:
    if isinstance(label, Array) and not label.ndim:
        label = label.item()
    if isinstance(label, int | np.integer) and NO_CLASS <= label < len(spec.classes):
        if label != NO_CLASS and not spec.class_counts[label]:
            raise InputError(f"the data had no example of class {spec.classes[label]!r}")
        return int(label)
    nearest = difflib.get_close_matches(str(label), spec.classes, n=10, cutoff=0)
    raise InputError(
        f"unknown class {label!r}; give a number from 0 to {len(spec.classes) - 1}, "
        f"or a name such as {', '.join(map(repr, nearest))}"
    )
