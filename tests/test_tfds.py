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

IMAGES = pixels(0, 24, 32, 32, 3)  # five training files and a test file, of four each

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


def place_archive(folder):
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
    subprocess.run(command, check=True)


def as_set(images):
    return sorted(image.tobytes() for image in images)


def shown(dataset):
    return as_set(np.rint(dataset[:] * 255).astype(np.uint8))


def test_cifar10_is_prepared_once_in_a_child_and_trained_on(tmp_path, capfd, monkeypatch):
    place_archive(tmp_path)
    dataset = dj.open_dataset("tfds:cifar10")
    assert shown(dataset) == as_set(IMAGES[:20]) and dataset.classes[dataset.labels[0]] == "d"
    assert "Downloading and preparing" in capfd.readouterr().out

    flags = ["--config.train.steps=2", "--config.data.held_out_split=test"]
    assert main(train_flags(tmp_path / "run", "tfds:cifar10", *flags)) == 0
    assert logged(tmp_path / "run")[-1]["held_out_loss"] > 0
    out = capfd.readouterr().out
    assert "Downloading and preparing" not in out and "4 held out" in out
    assert "tensorflow_datasets" not in sys.modules
    monkeypatch.setattr(subprocess, "run", None)  # a second start needs no child
    again = dj.open_dataset("tfds:cifar10", 32, channels=3)
    assert shown(again) == as_set(IMAGES[:20]) and again.other_splits == ("test",)


WRITE_PAIRS = """
import sys
import numpy as np, tensorflow_datasets as tfds

class Pairs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        views = {"left": tfds.features.Image(), "right": tfds.features.Image(shape=(6, 4, 1))}
        features = {"views": views, "kind": tfds.features.ClassLabel(names=["even", "odd"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for i in range(30):
            views = {"left": np.zeros((i + 1, 9, 3), "u1"), "right": np.full((6, 4, 1), i, "u1")}
            yield i, {"views": views, "kind": i % 2}

shards = tfds.download.DownloadConfig(num_shards=4, try_download_gcs=False)
Pairs(data_dir=sys.argv[1], file_format="array_record").download_and_prepare(download_config=shards)
"""


def test_prepared_data_in_a_bucket_with_a_slice_and_a_chosen_feature(tmp_path, bucket):
    subprocess.run([sys.executable, "-c", WRITE_PAIRS, tmp_path / "made"], check=True)
    bucket.put(str(tmp_path / "made" / "pairs"), "bucket/tfds/pairs", recursive=True)
    options = {"data_dir": "gs://bucket/tfds", "split": "train[3:27]"}
    with pytest.raises(dj.InputError, match=r"data\.key.*views/left, views/right"):
        dj.open_dataset("tfds:pairs", **options)
    dataset = dj.open_dataset("tfds:pairs", key="views/right", **options)
    numbers = np.rint(dataset[:][:, 0, 0, 0] * 255)
    assert dataset.shape == (6, 4, 1) and len(set(numbers)) == len(dataset) == 24
    assert dataset.other_splits == ()
    assert dataset.classes == ("even", "odd") and (dataset.labels == numbers % 2).all()


@pytest.mark.parametrize("network", ["refuses", "hangs"])
def test_with_no_network_the_error_names_the_alternatives(offline, network):
    if network == "hangs":
        offline.listen()
    with pytest.raises(dj.InputError, match=r"could not be downloaded.*FOLDER.*quickstart"):
        dj.open_dataset("tfds:cifar10")


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(dj.InputError, match=r"no data set 'cifar_10'.*cifar10") as error:
        dj.open_dataset("tfds:cifar_10")
    assert len(str(error.value)) < 200
