"""The child process that prepares a TFDS data set and decodes it into the cache."""

import functools
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import requests
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader

from diffusion_jax.data.cache import NamedFile, digest
from diffusion_jax.data.decoding import Shape
from diffusion_jax.data.tfds import ALTERNATIVES, tfds_cache
from diffusion_jax.errors import InputError


def prepare(name: str, split: str, shape: Shape) -> None:
    # TFDS's default file format stays, so that the user's other programs can share the data.
    builder = tfds.builder(name)
    feature = _image_feature(name, builder)
    if not builder.is_prepared():
        _give_up_quickly_offline()
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    count = builder.info.splits[split].num_examples
    stamp = (builder.data_path / "dataset_info.json").stat().mtime
    tfds_cache(name, split, shape).refresh(
        digest([builder.data_dir, stamp, count]),
        count,
        lambda: _encoded_images(builder, split, feature),
    )


def _image_feature(name: str, builder: tfds.core.DatasetBuilder) -> str:
    features = builder.info.features
    images = [key for key, kind in features.items() if isinstance(kind, tfds.features.Image)]
    if "image" in images:
        return "image"
    if len(images) != 1:
        raise InputError(
            f"tfds:{name} needs one image feature, or one named 'image'; "
            f"its features are {', '.join(features.keys())}"
        )
    return images[0]


def _encoded_images(
    builder: tfds.core.DatasetBuilder, split: str, feature: str
) -> Iterator[NamedFile]:
    decoders = {feature: tfds.decode.SkipDecoding()}
    if builder.info.file_format in tfds.core.FileFormat.with_random_access():
        examples = builder.as_data_source(split, decoders=decoders)
    else:
        examples = builder.as_dataset(split, decoders=decoders).as_numpy_iterator()
    for index, example in enumerate(examples):
        yield f"{split}[{index}]", io.BytesIO(example[feature])


def _give_up_quickly_offline() -> None:
    """TFDS sets no timeout and retries ten times, backing off for minutes. It has no option."""
    downloader.MAX_RETRIES = 1
    requests.Session.request = functools.partialmethod(  # type: ignore[method-assign, assignment]
        requests.Session.request, timeout=(5, 120)
    )


def _explain(name: str, error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    match error:
        case InputError():
            return str(error)
        case tfds.core.DatasetNotFoundError():
            guess = [line for line in lines if line.startswith("Did you mean")]
            return " ".join(
                [f"TFDS has no data set {name!r}; check the name in its catalogue.", *guess]
            )
        case requests.ConnectionError() | requests.Timeout():
            return f"tfds:{name} could not be downloaded; check the network, {ALTERNATIVES}"
        case _:
            return f"tfds:{name} could not be prepared ({' '.join(lines)}); {ALTERNATIVES}"


def main() -> None:
    name, split, shape, error_file = json.loads(sys.argv[1])
    try:
        prepare(name, split, tuple(shape))
    except Exception as error:  # a builder can raise anything, and the parent reports it
        Path(error_file).write_text(_explain(name, error), encoding="utf-8")
        sys.exit(1)


if __name__ == "__main__":
    main()
