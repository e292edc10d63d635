import os
import shutil
import threading

import numpy as np
import pytest
from helpers import contents, pixels, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import diffusion_jax as dj
from diffusion_jax.data import cache
from diffusion_jax.data.batches import batch_indices, prefetched
from diffusion_jax.data.decoding import decode
from diffusion_jax.data.sources import BUNDLED, BUNDLED_FILE, open_source

SHAPE = (8, 8, 3)
ORANGE, GREY, WHITE = (200, 100, 40), (100, 100, 100), (255, 255, 255)


def flat_image(mode, colour, size=(24, 16)):
    return Image.new(mode, size, colour)


@pytest.mark.parametrize(
    ("name", "image", "options", "shown"),
    [
        ("a.JPG", flat_image("RGB", ORANGE), {}, ORANGE),
        ("cmyk.jpg", flat_image("CMYK", (55, 155, 215, 0)), {}, ORANGE),
        ("a.webp", flat_image("RGB", ORANGE), {"lossless": True}, ORANGE),
        ("a.bmp", flat_image("RGB", ORANGE, (3, 5)), {}, ORANGE),
        ("a.gif", flat_image("RGB", ORANGE).quantize(), {}, ORANGE),
        ("clear.png", flat_image("RGB", ORANGE).quantize(), {"transparency": 0}, WHITE),
        ("half.png", flat_image("RGBA", (0, 0, 0, 155)), {}, GREY),
        ("grey_alpha.png", flat_image("LA", (0, 155)), {}, GREY),
        ("grey.png", flat_image("L", 100), {}, GREY),
        ("bit.png", flat_image("1", 1), {}, WHITE),
        ("deep.png", flat_image("I;16", 100 * 257), {}, GREY),
        ("deep.pgm", flat_image("I;16", 100 * 257), {}, GREY),
        ("big_endian.tif", Image.fromarray(np.full((9, 9), 100 * 257, ">u2")), {}, GREY),
        ("float.tif", flat_image("F", 100 / 255), {}, GREY),
    ],
)
def test_each_kind_of_file_is_read_as_a_viewer_shows_it(tmp_path, name, image, options, shown):
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(decode(tmp_path / name, SHAPE), np.full(SHAPE, shown), atol=2)


def test_a_photo_is_turned_upright_and_cropped_to_its_centre(tmp_path):
    upright, exif = pixels(0, 12, 8, 3), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise for display
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(decode(tmp_path / "a.png", SHAPE), upright[2:10])


def test_shrinking_does_not_alias(tmp_path):
    Image.fromarray(np.tile(np.uint8([255, 0, 0]), (72, 24))).save(tmp_path / "stripes.png")
    np.testing.assert_allclose(decode(tmp_path / "stripes.png", (8, 8, 1)), 85, atol=8)


def test_a_folder_names_its_bad_files_ignores_clutter_and_is_left_as_it_was(tmp_path):
    write_images(tmp_path / "cats", 3)
    (tmp_path / "cats" / "loop").symlink_to(tmp_path)
    (tmp_path / "cut.png").write_bytes((tmp_path / "cats" / "000.png").read_bytes()[:100])
    (tmp_path / "gone.png").symlink_to("nowhere")
    (tmp_path / "notes.txt").write_text("hello")
    for clutter in (".DS_Store", "._000.png", "Thumbs.db"):
        (tmp_path / clutter).write_text("x")
    before = contents(tmp_path)
    for _ in ("decoded", "cached"):
        dataset = open_source(str(tmp_path), "train", SHAPE)
        np.testing.assert_array_equal(dataset.images, pixels(0, 3, *SHAPE))
        named = [line.split("'")[1] for line in dataset.unreadable]
        assert named == ["gone.png", "cut.png", "notes.txt"]
    assert contents(tmp_path) == before


def test_files_are_decoded_once_and_again_when_they_change(tmp_path, monkeypatch):
    first = open_source(str(write_images(tmp_path, 2)), "train", SHAPE)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "decode", None)
        assert len(open_source(str(tmp_path), "train", SHAPE).images) == 2
    os.utime(write_images(tmp_path, 2, seed=1) / "000.png", (1, 1))
    second = open_source(str(tmp_path), "train", SHAPE)
    np.testing.assert_array_equal(second.images, pixels(1, 2, *SHAPE))
    np.testing.assert_array_equal(first.images, pixels(0, 2, *SHAPE))


def test_data_too_large_for_the_disk_is_refused(tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(dj.InputError, match="XDG_CACHE_HOME"):
        open_source(str(write_images(tmp_path, 2)), "train", SHAPE)


def test_the_bundled_data_is_small_and_balanced():
    assert BUNDLED_FILE.stat().st_size < 3_000_000
    with np.load(BUNDLED_FILE) as bundle:
        assert np.bincount(bundle["labels"]).tolist() == [600] * 10
        images = open_source(BUNDLED, "train", (28, 28, 1)).images
        np.testing.assert_array_equal(images[..., 0], bundle["images"])


@given(count=st.integers(1, 40), batch_size=st.integers(1, 50), seed=st.integers(0, 9))
def test_each_epoch_has_each_example_once(count, batch_size, seed):
    stream = np.concatenate([batch_indices(seed, s, batch_size, count) for s in range(count)])
    assert (np.sort(stream.reshape(-1, count)) == np.arange(count)).all()


def test_the_order_differs_between_epochs_and_seeds():
    orders = {tuple(batch_indices(seed, step, 20, 20)) for seed in (0, 1) for step in (0, 1)}
    assert len(orders) == 4


def test_batches_come_in_order_and_are_fetched_ahead():
    reached = threading.Event()
    batches = prefetched(lambda step: (step == 7 and reached.set()) or step, range(5, 15))
    assert next(batches) == 5 and reached.wait(30)
    assert list(batches) == list(range(6, 15))
