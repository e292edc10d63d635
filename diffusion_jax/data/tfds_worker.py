"""The child process that prepares a TFDS data set and decodes it into the cache."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import requests
import tensorflow_datasets as tfds
from jaxtyping import Int
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.proto import tf_example_pb2

from diffusion_jax.data.cache import ImageFiles, decoded
from diffusion_jax.data.dataset import NO_CLASS
from diffusion_jax.data.sizing import Wanted, shape_for
from diffusion_jax.data.tfds import ALTERNATIVES, Request, manifest_name, stamp_of
from diffusion_jax.data.workers import Workers
from diffusion_jax.errors import InputError
from diffusion_jax.files import replacing

Features = Mapping[str, tfds.features.FeatureConnector]  # by path, as in "objects/image"


def prepare(request: Request, wanted: Wanted, workers: Workers) -> dict[str, Any]:
    """Decodes the images, and gives the manifest."""
    builder = tfds.builder(request.name, data_dir=request.data_dir or None)
    features = dict(_flattened(builder.info.features))
    key, label_key = _image_key(request, features), _label_key(request, features)
    if not builder.is_prepared():
        _give_up_quickly_offline()
        # TFDS's default file format stays, so that the user's other programs can share the data.
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    split, info_file = builder.info.splits[request.split], f"{builder.data_dir}/dataset_info.json"
    labels, stamp = np.full(split.num_examples, NO_CLASS), stamp_of(info_file)
    labelled = 0

    def encoded_images(places: Int[np.ndarray, " some"]) -> Iterator[bytes]:
        """Notes the labels on the way, so that data in a bucket is read once."""
        nonlocal labelled
        asked = np.isin(np.arange(places[-1] + 1), places)
        examples = _examples(builder, request.split, key, label_key)
        for place, (is_asked, (image, label)) in enumerate(zip(asked, examples, strict=False)):
            labels[place], labelled = label, max(labelled, place + 1)
            if is_asked:
                yield image

    files = ImageFiles(
        json.dumps([builder.data_dir, request.split, key]),
        stamp + np.arange(len(labels), dtype=np.uint64),
        encoded_images,
        builder.info.dataset_size / builder.info.splits.total_num_examples,
        seekable=False,
    )
    declared = {1: 1, 3: 3, 4: 3}.get(features[key].shape[-1])
    shape = shape_for(
        files, dataclasses.replace(wanted, channels=wanted.channels or declared), workers
    )
    decoded(files, shape, workers)
    if label_key and labelled < len(labels):
        collections.deque(encoded_images(np.array([len(labels) - 1])), maxlen=0)
    return {
        "source": files.source,
        "shape": shape,
        "info_file": info_file,
        "stamp": stamp,
        "classes": features[label_key].names if label_key else [],
        "labels": labels.tolist(),
        "other_splits": [
            str(name)
            for name, other in builder.info.splits.items()
            if not _shards(other) & _shards(split)
        ],
    }


def _shards(split: tfds.core.SplitInfo) -> set[str]:
    return {shard.filename for shard in split.file_instructions}


def _flattened(features: tfds.features.FeaturesDict, above: str = "") -> Iterator[tuple[str, Any]]:
    for name, feature in features.items():
        if isinstance(feature, tfds.features.FeaturesDict):
            yield from _flattened(feature, f"{above}{name}/")
        else:
            yield above + name, feature


def _image_key(request: Request, features: Features) -> str:
    images = sorted(k for k, kind in features.items() if isinstance(kind, tfds.features.Image))
    key = request.key or (images[0] if len(images) == 1 else "image")
    if key not in images:
        raise InputError(
            f"set data.key to an image feature of tfds:{request.name}: it has "
            + (", ".join(images) or f"none among {', '.join(features)}")
        )
    if features[key].np_dtype == np.float32:  # TFDS packs each float into four bytes of a PNG
        raise InputError(f"{key!r} in tfds:{request.name} holds floats; save them as an .npy file")
    return key


def _label_key(request: Request, features: Features) -> str:
    labels = [key for key, kind in features.items() if isinstance(kind, tfds.features.ClassLabel)]
    if request.label_key and request.label_key not in labels:
        raise InputError(
            f"set data.label_key to a class feature of tfds:{request.name}: it has "
            + (", ".join(labels) or "none")
        )
    return request.label_key or (labels[0] if len(labels) == 1 else "label" * ("label" in labels))


def _examples(
    builder: tfds.core.DatasetBuilder, split: str, key: str, label_key: str
) -> Iterator[tuple[bytes, int]]:
    """Shard by shard, so in the same order each time, and with nothing decoded."""
    for shard in builder.info.splits[split].file_instructions:
        with _on_this_disk(shard.filename) as path:
            records = _records(path, builder.info.file_format)
            for record in itertools.islice(records, shard.skip, shard.skip + shard.take):
                features = tf_example_pb2.Example.FromString(record).features.feature
                label = features[label_key].int64_list.value[0] if label_key else NO_CLASS
                yield features[key].bytes_list.value[0], label


def _records(path: str, file_format: tfds.core.FileFormat) -> Iterator[bytes]:
    if file_format == tfds.core.FileFormat.ARRAY_RECORD:
        from array_record.python.array_record_module import ArrayRecordReader

        with contextlib.closing(ArrayRecordReader(path)) as reader:
            yield from (reader.read() for _ in range(reader.num_records()))
    else:
        records = tfds.core.file_adapters.ADAPTER_FOR_FORMAT[file_format].make_tf_data(path)
        for batch in records.batch(64).as_numpy_iterator():
            yield from batch


@contextlib.contextmanager
def _on_this_disk(shard: str) -> Iterator[str]:
    """Not every format's reader can reach a bucket."""
    if "://" not in shard:
        yield shard
        return
    with tempfile.NamedTemporaryFile() as copy, tfds.core.Path(shard).open("rb") as remote:
        shutil.copyfileobj(remote, copy, 2**24)
        copy.flush()
        yield copy.name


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
    fields, (size, *rest), count, folder, error_file = json.loads(sys.argv[1])
    request, wanted = Request(**fields), Wanted(size and tuple(size), *rest)
    try:
        with Workers(count) as workers:
            manifest = prepare(request, wanted, workers)
        # A resumed run asks for the shape that its first start found.
        for asked in (wanted, Wanted(manifest["shape"][:2], manifest["shape"][2])):
            with replacing(Path(folder, manifest_name(asked))) as partial:
                partial.write_text(json.dumps(manifest))
    except Exception as error:  # a builder can raise anything, and the parent reports it
        Path(error_file).write_text(_explain(request.name, error), encoding="utf-8")
        sys.exit(1)


if __name__ == "__main__":
    main()
