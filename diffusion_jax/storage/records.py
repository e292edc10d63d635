"""The JSON files that describe a model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusion_jax.errors import InputError, gist


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())  # from bytes, it takes a BOM and UTF-16 too
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({gist(error)})") from None
    if not isinstance(record, dict):
        raise InputError(f"{path} must hold a JSON object")
    return record


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_versioned(path: Path, readable: int) -> dict[str, Any]:
    record = read_json(path)
    require_version(path, record.pop("format_version", None), readable)
    return record


def require_version(path: object, version: object, readable: int) -> None:
    if version is None:
        raise InputError(f"{path} has no format_version, so diffusion_jax did not write it")
    if version not in range(1, readable + 1):
        raise InputError(
            f"{path} has format version {version}, and this diffusion_jax reads up to "
            f"{readable}; upgrade diffusion_jax"
        )
