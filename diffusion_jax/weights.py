"""A tree of weights by name, and its checksum."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict


def named(weights: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves by their dotted names."""
    return dict(flatten_dict(weights, sep="."))


def digest(weights: Mapping[str, Any]) -> str:
    """The SHA-256 of the float32 weights, in the order of their names."""
    hashed = hashlib.sha256()
    for _, tensor in sorted(named(weights).items()):
        hashed.update(np.ascontiguousarray(tensor, "<f4").data)
    return hashed.hexdigest()
