"""Folders of images, as people keep them."""

import io
import os
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from helpers import contents, pixels, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

import diffusion_jax as dj
from diffusion_jax.data import cache
from diffusion_jax.data.bundled_images import BUNDLED, BUNDLED_FILE
from diffusion_jax.data.decoding import decode
from diffusion_jax.data.plain_jpeg import read_plain_jpeg
from diffusion_jax.data.sizing import suited_size
from diffusion_jax.data.workers import Workers

SHAPE = (8, 8, 3)
ORANGE, GREY, WHITE = (200, 100, 40), (100, 100, 100), (255, 255, 255)


def flat_image(mode, colour, size=(24, 16)):
    return Image.new(mode, size, colour)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(file, shape=SHAPE):
    return np.frombuffer(decode(file, shape), np.uint8).reshape(shape)


def shown(dataset):
    return np.rint(dataset[:] * 255)


def swapped_profile():
    """sRGB with the red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def long_note():
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    return info


KINDS = [
    ("a.JPG", flat_image("RGB", ORANGE), {}, ORANGE),
    ("big.jpeg", flat_image("RGB", ORANGE, (801, 603)), {"progressive": True}, ORANGE),
    ("cmyk.jpg", flat_image("CMYK", (55, 155, 215, 0)), {}, ORANGE),
    ("profile.jpg", flat_image("RGB", ORANGE[::-1]), {"icc_profile": swapped_profile()}, ORANGE),
    ("bad_profile.jpg", flat_image("RGB", ORANGE), {"icc_profile": b"nonsense"}, ORANGE),
    ("grey_with_rgb_profile.jpg", flat_image("L", 100), {"icc_profile": swapped_profile()}, GREY),
    ("bad_exif.png", flat_image("RGB", ORANGE), {"exif": b"Exif\0\0nonsense"}, ORANGE),
    ("edited.png", flat_image("RGB", ORANGE), {"pnginfo": long_note()}, ORANGE),
    ("png_by_another_name.jpg", flat_image("RGB", ORANGE), {"format": "PNG"}, ORANGE),
    ("a.webp", flat_image("RGB", ORANGE), {"lossless": True}, ORANGE),
    ("a.avif", flat_image("RGB", ORANGE), {"quality": 100}, ORANGE),
    ("a.jp2", flat_image("RGB", ORANGE), {}, ORANGE),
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
    ("inverted.tif", flat_image("I;16", 155 * 257), {"tiffinfo": {262: 0}}, GREY),
    ("clear_deep.png", flat_image("I;16", 7), {"transparency": 7}, WHITE),
    ("lab.tif", flat_image("RGB", ORANGE).convert("LAB"), {}, ORANGE),
]


def test_each_kind_of_file_is_read_as_a_viewer_shows_it(tmp_path):
    for name, image, options, _ in KINDS:
        image.save(tmp_path / name, **options)
    pillow_heif.from_pillow(flat_image("RGB", ORANGE, (64, 64))).save(tmp_path / "IMG.HEIC")
    expected = sorted([("IMG.HEIC", ORANGE), *((name, colour) for name, *_, colour in KINDS)])
    dataset = dj.open_dataset(tmp_path, 8)
    assert dataset.unreadable == () and dataset[:].dtype == np.float32
    for image, (name, colour) in zip(shown(dataset), expected, strict=True):
        np.testing.assert_allclose(image, np.full(SHAPE, colour), atol=3, err_msg=name)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_and_cropped_to_its_centre(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    file = encoded(Image.fromarray(pixels(0, 12, 8, 3)), kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert upright.shape[:2] == ((8, 12) if orientation >= 5 else (12, 8))
    np.testing.assert_array_equal(
        decoded(file), upright[:, 2:10] if orientation >= 5 else upright[2:10]
    )


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_shrinking_does_not_alias(kind):
    stripes = Image.fromarray(np.tile(np.uint8([255, 0, 0]), (720, 240)))
    np.testing.assert_allclose(decoded(encoded(stripes, kind, quality=98), (8, 8, 1)), 85, atol=8)


@given(
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    channels=st.sampled_from([1, 3]),
    options=st.fixed_dictionaries({"optimize": st.booleans(), "subsampling": st.integers(0, 2)}),
)
def test_the_short_cut_for_plain_jpegs_gives_pillows_pixels(height, width, channels, options):
    image = Image.fromarray(pixels(0, height, width, 3)).convert("L" if channels == 1 else "RGB")
    file, shape = encoded(image, "JPEG", **options), (height, width, channels)
    assert read_plain_jpeg(file, shape) == Image.open(io.BytesIO(file)).tobytes()
    assert read_plain_jpeg(file, (height + 1, width, channels)) is None
    assert read_plain_jpeg(encoded(image, "JPEG", icc_profile=b"any"), shape) is None
    with pytest.raises((ValueError, OSError)):
        decode(file[:-20], shape)


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    whole = encoded(flat_image("RGB", ORANGE), "PNG")
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


def test_a_folder_names_its_bad_files_ignores_clutter_and_is_left_as_it_was(tmp_path):
    write_images(tmp_path / "cats", 3)
    (tmp_path / "cats" / "loop").symlink_to(tmp_path)
    (tmp_path / "cut.png").write_bytes((tmp_path / "cats" / "000.png").read_bytes()[:100])
    (tmp_path / "gone.png").symlink_to("nowhere")
    (tmp_path / "huge.png").write_bytes(png_claiming(25_000, 20_001))
    (tmp_path / "notes.txt").write_text("hello")
    flat_image("RGB", ORANGE).save(tmp_path / "raw.NEF", "TIFF")
    flat_image("F", 300.0).save(tmp_path / "kelvin.tif")
    flat_image("I", 200).save(tmp_path / "labels.tif")
    (tmp_path / "best").symlink_to("cats")
    os.mkfifo(tmp_path / "pipe")
    write_images(tmp_path / "@eaDir", 1)
    for clutter in (".DS_Store", "._000.png", "Thumbs.db", "Icon\r", "a.png:Zone.Identifier"):
        (tmp_path / clutter).write_text("x")
    before = contents(tmp_path)
    for _ in ("decoded", "cached"):
        dataset = dj.open_dataset(tmp_path)
        np.testing.assert_array_equal(shown(dataset), pixels(0, 3, *SHAPE))
        named = dict(line.replace("'", "").split(": ", 1) for line in dataset.unreadable)
        tiffs = ["kelvin.tif", "labels.tif"]
        assert [*named] == ["gone.png", "cut.png", "huge.png", *tiffs, "notes.txt", "raw.NEF"]
        assert "limit of 500000000" in named["huge.png"]
    assert contents(tmp_path) == before


def test_a_photo_beyond_pillows_own_limit_is_read(tmp_path):
    flat_image("L", 100, (16_320, 12_240)).save(tmp_path / "200_megapixels.jpg")
    dataset = dj.open_dataset(tmp_path)
    assert dataset.shape == (64, 88, 1) and abs(shown(dataset) - 100).max() <= 1


@pytest.mark.parametrize("files", [[], ["notes.txt"]])
def test_a_folder_with_no_images_says_what_was_looked_for(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text("hello")
    with pytest.raises(dj.InputError, match=r"no readable image.*JPEG, PNG"):
        dj.open_dataset(tmp_path)


def test_subfolders_are_classes_below_whatever_they_all_share(tmp_path):
    for folder, count in {"all/dog/2019": 2, "all/dog/2020": 1, "all/cafe\u0301": 1}.items():
        (tmp_path / folder).mkdir(parents=True)
        write_images(tmp_path / folder, count)
    (tmp_path / "all/empty").mkdir()
    (tmp_path / "README").write_text("hello")
    dataset = dj.open_dataset(tmp_path)
    assert dataset.classes == ("caf\xe9", "dog") and dataset.labels.tolist() == [0, 1, 1, 1]
    write_images(tmp_path / "all", 1)
    assert dj.open_dataset(tmp_path).labels.tolist() == [-1, 0, 1, 1, 1]


def test_folders_for_splits_and_links_are_not_classes(tmp_path):
    for split in ("train", "Test"):
        (tmp_path / split).mkdir()
        for name in ("cat", "dog"):
            write_images(tmp_path / split / name, 1)
    (tmp_path / "train" / "best").symlink_to("dog")
    dataset = dj.open_dataset(tmp_path)
    assert dataset.classes == ("cat", "dog") and dataset.labels.tolist() == [0, 1, 0, 1]


def test_one_colour_image_among_many_grey_ones_keeps_its_colour(tmp_path):
    for index in range(600):
        flat_image("L", 100, (12, 10)).save(tmp_path / f"{index}.png")
    assert dj.open_dataset(tmp_path).shape == (10, 12, 1)
    flat_image("RGB", ORANGE).save(tmp_path / "last.png")
    assert shown(dj.open_dataset(tmp_path))[-1, 0, 0].tolist() == list(ORANGE)


@pytest.mark.parametrize(
    ("sizes", "suited"),
    [
        ([(218, 178)] * 3 + [(50, 50)], (218, 178)),
        ([(3000, 4000)] * 3, (64, 88)),
        ([(30, 20_000)], (64, 256)),
        ([(3000, 4000), (4000, 3000)], (64, 64)),
        ([(20, 30), (24, 24), (40, 28)], (24, 24)),
    ],
)
def test_the_size_that_suits(sizes, suited):
    assert suited_size(sizes) == suited


@pytest.fixture
def decodings(monkeypatch):
    """The names of the files decoded so far. It is done here, and not by workers."""
    names = []

    def each(self, read, files, bytes_each):
        for file in files:
            names.append(os.path.basename(file))
            yield read(file)

    monkeypatch.setattr(Workers, "map", each)
    return names


def test_only_new_and_changed_files_are_decoded_again(tmp_path, decodings):
    first = dj.open_dataset(write_images(tmp_path, 4), 8, channels=3)
    expected, status = pixels(0, 5, *SHAPE), (tmp_path / "001.png").stat()
    expected[1] = expected[1, ::-1]
    for index in (1, 4):
        Image.fromarray(expected[index]).save(tmp_path / f"00{index}.png")
    os.utime(tmp_path / "001.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "002.png").unlink()
    for _ in range(2):
        second = dj.open_dataset(tmp_path, 8, channels=3)
        np.testing.assert_array_equal(shown(second), expected[[0, 1, 3, 4]])
    assert decodings[4:] == ["001.png", "004.png"]
    third = dj.open_dataset(write_images(tmp_path, 5, seed=1), 8, channels=3)
    assert len(third.store) == 5  # the stale rows are gone
    np.testing.assert_array_equal(shown(first), pixels(0, 4, *SHAPE))


@pytest.mark.parametrize("damaged", [cache.PIXELS, cache.JOURNAL])
def test_a_cache_cut_off_anywhere_is_mended(tmp_path, monkeypatch, decodings, damaged):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SECONDS_BETWEEN_COMMITS", 0)
    dj.open_dataset(write_images(tmp_path / "photos", 6), 8, channels=3)
    (path,) = (tmp_path / "cache").rglob(damaged)
    size = path.stat().st_size
    for length in (0, 1, size // 3, size // 2, size - 1):
        os.truncate(path, length)
        decodings.clear()
        dataset = dj.open_dataset(tmp_path / "photos", 8, channels=3)
        np.testing.assert_array_equal(shown(dataset), pixels(0, 6, *SHAPE))
    assert decodings == ["005.png"]


KILLED_HALF_WAY = """
import os, sys
import diffusion_jax as dj
from diffusion_jax.data import cache
cache.SECONDS_BETWEEN_COMMITS = 0
cache.Progress.show = lambda self, done: done == 20 and os.kill(os.getpid(), 9)
dj.open_dataset(sys.argv[1])
"""
OPENING = """
import sys
import diffusion_jax as dj
print(dj.open_dataset(sys.argv[1])[:].sum(), "jax" in sys.modules)
"""


def test_after_a_kill_two_processes_at_once_finish_the_work_once(tmp_path):
    write_images(tmp_path, 40)
    # It returns only when the workers, which share its output, have ended too.
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_HALF_WAY, tmp_path], capture_output=True, timeout=60
    )
    assert killed.returncode == -9
    command = [sys.executable, "-c", OPENING, tmp_path]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [process.communicate()[0] for process in both]
    assert "".join(outputs).count("Decoding 21/21") == "".join(outputs).count("Decoding") == 1
    for output in outputs:
        total, imported_jax = output.split()[-2:]
        assert float(total) == pytest.approx(pixels(0, 40, *SHAPE).sum() / 255)
        assert imported_jax == "False"


def test_data_too_large_for_the_disk_is_refused(tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(dj.InputError, match="XDG_CACHE_HOME"):
        dj.open_dataset(write_images(tmp_path, 2), 8, channels=3)


def test_the_bundled_data_is_small_and_balanced():
    assert BUNDLED_FILE.stat().st_size < 3_000_000
    dataset = dj.open_dataset(BUNDLED)
    assert np.bincount(dataset.labels).tolist() == [600] * 10 == [600] * len(dataset.classes)
    with np.load(BUNDLED_FILE) as bundle:
        np.testing.assert_array_equal(shown(dataset)[..., 0], bundle["images"])
    assert dataset[3].shape == (28, 28, 1) and dataset[[3, -1]].shape == (2, 28, 28, 1)
