"""TFDS's real cifar10 builder, on a small archive in the official format. Nothing is downloaded."""

import io
import socket
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from helpers import logged, pixels, train_flags

import diffusion_jax as dj
from diffusion_jax.cli import main
from diffusion_jax.data.sources import open_source

IMAGES = pixels(0, 24, 32, 32, 3)  # five training files and a test file, of four each
SHAPE = (32, 32, 3)

# TFDS trusts a file that it finds in its download cache under the name it would have given it.
PLACE_IN_DOWNLOAD_CACHE = """
import shutil, sys
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import resource
builder = tfds.builder("cifar10")
((url, info),) = builder.url_infos.items()
path = builder.data_dir_root / "downloads/cifar10" / resource.get_dl_fname(url, info.checksum)
path.parent.mkdir(parents=True)
shutil.copy(sys.argv[1], path)
resource.write_info_file(url, path, "cifar10", info.filename, info)
if sys.argv[2:]:
    builder.download_and_prepare(file_format=sys.argv[2])
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """An empty TFDS folder, and a proxy on a loopback port that refuses every connection."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        yield port


def place_archive(folder, *prepare_as):
    files = {"batches.meta.txt": "\n".join("abcdefghij").encode()}
    names = [f"data_batch_{i}.bin" for i in range(1, 6)] + ["test_batch.bin"]
    for name, images in zip(names, np.split(IMAGES, 6), strict=True):
        # A record is a label byte, then the red, green and blue planes.
        files[name] = b"".join(b"\x03" + image.transpose(2, 0, 1).tobytes() for image in images)
    with tarfile.open(folder / "archive.tar.gz", "w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    command = [sys.executable, "-c", PLACE_IN_DOWNLOAD_CACHE, folder / "archive.tar.gz"]
    subprocess.run([*command, *prepare_as], check=True)


def as_set(images):
    return sorted(image.tobytes() for image in images)


def test_cifar10_is_prepared_once_in_a_child_and_trained_on(tmp_path, capfd):
    place_archive(tmp_path)
    assert as_set(open_source("tfds:cifar10", "train", SHAPE).images) == as_set(IMAGES[:20])
    assert "Downloading and preparing" in capfd.readouterr().out

    assert main(train_flags(tmp_path / "run", "tfds:cifar10", "--config.train.steps=2")) == 0
    assert logged(tmp_path / "run")[-1]["step"] == 2
    assert "Downloading and preparing" not in capfd.readouterr().out
    assert "tensorflow_datasets" not in sys.modules
    with pytest.raises(dj.InputError, match="valid"):
        open_source("tfds:cifar10", "valid", SHAPE)


def test_data_already_prepared_as_array_record_is_read(tmp_path):
    place_archive(tmp_path, "array_record")
    assert as_set(open_source("tfds:cifar10", "test", SHAPE).images) == as_set(IMAGES[20:])


@pytest.mark.parametrize("network", ["refuses", "hangs"])
def test_with_no_network_the_error_names_the_alternatives(offline, network):
    if network == "hangs":
        offline.listen()
    with pytest.raises(dj.InputError, match=r"could not be downloaded.*FOLDER.*quickstart"):
        open_source("tfds:cifar10", "train", SHAPE)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(dj.InputError, match=r"no data set 'cifar_10'.*cifar10") as error:
        open_source("tfds:cifar_10", "train", SHAPE)
    assert len(str(error.value)) < 200
