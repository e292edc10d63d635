"""TensorFlow Datasets, by way of a child process.

Preparing data needs TensorFlow, which must stay out of the process that owns the accelerator.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from diffusion_jax.data.cache import Cache, Dataset
from diffusion_jax.data.decoding import Shape
from diffusion_jax.errors import InputError

ALTERNATIVES = (
    "set TFDS_DATA_DIR to a prepared copy, pass --config.data.source=FOLDER_OF_IMAGES, "
    "or try --config=quickstart, which downloads nothing"
)


def tfds_cache(name: str, split: str, shape: Shape) -> Cache:
    return Cache(json.dumps(["tfds", name, split, os.environ.get("TFDS_DATA_DIR")]), shape)


def open_tfds(name: str, split: str, shape: Shape) -> Dataset:
    if importlib.util.find_spec("tensorflow_datasets") is None:
        raise InputError(
            f"tfds:{name} needs the tfds extra: in a clone, run `pip install -r requirements.txt`; "
            "or pass --config.data.source=FOLDER_OF_IMAGES"
        )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),  # the child finds this package, installed or not
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    with tempfile.TemporaryDirectory() as scratch:
        error_file = Path(scratch, "error")
        request = json.dumps([name, split, shape, str(error_file)])
        command = [sys.executable, "-P", "-m", "diffusion_jax.data.tfds_worker", request]
        # TFDS draws its progress on standard error.
        status = subprocess.run(command, env=environment, stderr=subprocess.STDOUT).returncode
        if error_file.exists():
            raise InputError(error_file.read_text(encoding="utf-8"))
    if status:
        raise InputError(f"preparing tfds:{name} ended with status {status}; {ALTERNATIVES}")
    return tfds_cache(name, split, shape).open()
