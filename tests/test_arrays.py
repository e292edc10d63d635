"""Arrays, as scientists keep them, and samples in their units."""

import dataclasses
import pickle
import statistics
import tracemalloc

import jax
import numpy as np
import pytest
from helpers import normal, tiny_config, with_random_weights
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import diffusion_jax as dj
from diffusion_jax.cli import main
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.data import array_files
from diffusion_jax.scaling import measure_scaling

KEY = jax.random.key(0)
COUNTS = np.arange(6 * 5 * 7 * 2).reshape(6, 5, 7, 2) % 101


def saved(folder, array, name="a.npy"):
    np.save(folder / name, array)
    return folder / name


def model_of(path, **changes):
    """Untrained, a network that predicts v is the exact denoiser of white noise."""
    open_shape = {"data__source": str(path), "data__image_size": None, "data__channels": None}
    config = tiny_config(
        diffusion__prediction="v", sampling__sampler="unipc", **open_shape, **changes
    )
    config.sampling.steps = 20
    return dj.init(config, KEY)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u8", "f2", "f4", ">f8", "g"])
def test_any_numeric_type_keeps_its_values(tmp_path, dtype):
    array = COUNTS.astype(dtype)
    dataset = dj.open_dataset(saved(tmp_path, array))
    assert dataset[:].dtype == np.float32 and len(dataset) == 6
    np.testing.assert_array_equal(dataset[[4, 1]], array[[4, 1]])
    np.testing.assert_allclose(dataset.scaling.spread, array.astype(float).std((0, 1, 2)))


def test_each_way_of_storing_an_array_gives_the_same_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "BYTES_AT_ONCE", 1200)
    np.savez(tmp_path / "a.npz", fields=COUNTS, time=np.arange(6), about={"pickled": "too"})
    np.savez_compressed(tmp_path / "b.npz", x=COUNTS + 1, y=np.asfortranarray(COUNTS))
    ways = [
        dj.open_dataset(tmp_path / "a.npz"),
        dj.open_dataset(tmp_path / "b.npz", key="y"),
        dj.open_dataset(saved(tmp_path, np.asfortranarray(COUNTS), "f.npy")),
        dj.open_dataset(saved(tmp_path, COUNTS.transpose(0, 3, 1, 2).copy()), channel_axis=1),
        dj.open_dataset(saved(tmp_path, COUNTS[..., 0] + 1j * COUNTS[..., 1], "c.npy")),
    ]
    for dataset in ways:
        np.testing.assert_array_equal(dataset[:], COUNTS)
        np.testing.assert_allclose(dataset.scaling.mean, COUNTS.mean((0, 1, 2)))
    np.savez(tmp_path / "a.npz", fields=COUNTS[:3] * 2)
    np.testing.assert_array_equal(dj.open_dataset(tmp_path / "a.npz")[:], COUNTS[:3] * 2)
    np.testing.assert_array_equal(ways[0][:], COUNTS)


def test_an_npz_is_copied_once_and_again_if_the_copy_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    np.savez(tmp_path / "a.npz", COUNTS)
    assert dj.open_dataset(tmp_path / "a.npz", channel_axis=np.int64(1)).shape == (7, 2, 5)
    assert len(dj.open_dataset(tmp_path / "a.npz").scaling.mean) == 2
    (copy,) = (tmp_path / "cache").rglob("*.npy")
    copy.unlink()
    np.testing.assert_array_equal(dj.open_dataset(tmp_path / "a.npz")[:], COUNTS)


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_an_array_is_never_held_in_memory(tmp_path, monkeypatch, save):
    monkeypatch.setattr(array_files, "BYTES_AT_ONCE", 2**18)
    save(tmp_path / "a", np.ones((2000, 64, 64), np.float32))
    tracemalloc.start()
    dataset = dj.open_dataset(next(tmp_path.iterdir()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4e6 and dataset[-1].shape == (64, 64, 1)


@given(
    exponent=st.integers(-280, 280), offset=st.sampled_from([0, -3, 1e9]), cut=st.integers(1, 49)
)
def test_the_scaling_is_exact_however_large_or_small(exponent, offset, cut):
    values = (np.float64(normal(0, 50)) + offset) * 10.0**exponent
    scaling = measure_scaling([values[None, :cut], values[None, cut:]])
    spread = statistics.pstdev(values.tolist())  # in exact fractions
    assert scaling.spread[0] == pytest.approx(spread, rel=1e-6, abs=0)
    assert abs(scaling.mean[0] - statistics.mean(values.tolist())) < 1e-6 * spread


def test_labels_by_number_or_by_name(tmp_path):
    names = np.array(["wet", "dry", "wet", "wet", "dry", "dry"])
    np.savez(
        tmp_path / "a.npz", x=COUNTS, y=[[3], [0], [3], [1], [1], [3]], names=names, t=normal(0, 6)
    )
    assert dj.open_dataset(tmp_path / "a.npz").classes == ()
    assert dj.open_dataset(tmp_path / "a.npz", label_key="y").labels.tolist() == [3, 0, 3, 1, 1, 3]
    named = dj.open_dataset(tmp_path / "a.npz", label_key="names")
    assert [named.classes[label] for label in named.labels] == names.tolist()
    np.savez(tmp_path / "b.npz", x=COUNTS, y=[1, -1] * 3, names=np.strings.encode(["é", "a"] * 3))
    assert dj.open_dataset(tmp_path / "b.npz", label_key="y").classes == ("-1", "1")
    assert dj.open_dataset(tmp_path / "b.npz", label_key="names").classes == ("a", "é")
    with pytest.raises(dj.InputError, match="whole numbers"):
        dj.open_dataset(tmp_path / "a.npz", label_key="t")


def holed(value):
    array = COUNTS.astype(float)
    array[4, 2, 3, 1] = value
    return array


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (holed(np.nan), {}, "nan in example 4, at row 2, column 3, channel 1"),
        (holed(-np.inf), {}, "-inf in example 4"),
        (np.ones((4, 3, 16, 16)), {}, "1 for 3 channels of 16×16, or to -1 for 16 channels"),
        (np.ones((4, 2, 8, 12)), {}, "channel_axis"),
        (np.ones((4, 3, 1, 100)), {}, "channel_axis"),
        (np.ones((32, 32, 3)), {}, "channels or a width"),
        (np.ones((32, 32)), {}, "examples, height, width"),
        (np.ones((0, 8, 8)), {}, "not empty"),
        (np.array([np.ones(2), np.ones(3)], object), {}, "pickled"),
        (np.full((2, 8, 8), "a"), {}, "not numbers"),
        (COUNTS, {"image_size": 32}, "never resized"),
        (COUNTS, {"key": "x"}, "no key"),
        (COUNTS, {"channel_axis": 2}, "1 or -1"),
    ],
)
def test_a_bad_array_gets_its_cause(tmp_path, monkeypatch, array, options, cause):
    monkeypatch.setattr(array_files, "BYTES_AT_ONCE", 1200)
    with pytest.raises(dj.InputError, match=cause):
        dj.open_dataset(saved(tmp_path, array), **options)


def test_a_bad_file_gets_its_cause(tmp_path):
    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.savez(tmp_path / "two.npz", x_train=COUNTS, x_test=COUNTS)
    np.savez(tmp_path / "objects.npz", np.array([Runs()]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Runs()))
    (tmp_path / "cut.npy").write_bytes(saved(tmp_path, COUNTS).read_bytes()[:-8])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "two.npz").read_bytes()[:-100])
    (tmp_path / "empty.npy").touch()
    causes = {
        "two.npz": r"'x_train' \(6, 5, 7, 2\), 'x_test'.*data.key",
        "none.npy": "not a folder",
    }
    causes |= dict.fromkeys(["objects.npz", "pickle.npy"], "pickled")
    for name, cause in (
        causes | dict.fromkeys(["cut.npy", "cut.npz", "empty.npy"], "cut short")
    ).items():
        with pytest.raises(dj.InputError, match=cause):
            dj.open_dataset(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("mean", "spread", "dtype"),
    [
        ([101_325, -2e-20, 3e20, 7], [800, 1e-21, 1e20, 0], np.float32),
        ([1.7e9, 1e-200, -1e200, 7], [1, 1e-200, 1e199, 0], np.float64),
    ],
)
def test_samples_keep_the_datas_units_and_tails(tmp_path, mean, spread, dtype):
    mean, spread = np.array(mean), np.array(spread)
    params = model_of(saved(tmp_path, mean + spread * normal(0, 200, 6, 5, 4)))
    dj.export(params, tmp_path / "model")
    samples = np.asarray(dj.sample(dj.load(tmp_path / "model"), KEY, 400))
    assert (
        samples.dtype == dtype and samples.shape == (400, 6, 5, 4) and (samples[..., 3] == 7).all()
    )
    unit = (samples[..., :3] - mean[:3]) / spread[:3]
    np.testing.assert_allclose(unit.mean((0, 1, 2)), 0, atol=0.05)
    np.testing.assert_allclose(unit.std((0, 1, 2)), 1, atol=0.05)
    assert abs(unit).max() > 3.5

    flags = ["--mode=sample", f"--model={tmp_path / 'model'}", "--num_samples=400"]
    assert main([*flags, f"--output={tmp_path / 'out.npy'}"]) == 0
    written = np.load(tmp_path / "out.npy")
    assert written.dtype == dtype and (abs(written - samples) <= 1e-3 * spread).all()
    assert main([*flags, f"--output={tmp_path / 'out.png'}"]) == 0
    assert 30 < np.asarray(Image.open(tmp_path / "out.png"))[2:8, 2:17].std() < 70
    assert main([*flags, f"--output={tmp_path / 'folder'}"]) == 1
    with pytest.raises(dj.InputError, match="units"):
        dj.export(params, tmp_path / "theirs", "diffusers")
    if dtype == np.float64:
        with pytest.raises(dj.InputError, match="jax_enable_x64"):
            jax.jit(dj.sample)(params, KEY)


@pytest.fixture(scope="module")
def uniform(tmp_path_factory):
    array = np.random.default_rng(0).uniform((-5, 100), (-3, 900), (64, 8, 8, 2))
    return array, saved(tmp_path_factory.mktemp("uniform"), array)


def test_clipping_is_to_each_channels_range_and_only_if_asked(uniform):
    array, params = uniform[0], model_of(uniform[1])
    low, high = array.min((0, 1, 2)), array.max((0, 1, 2))
    assert (np.max(dj.sample(params, KEY), (0, 1, 2)) > high).all()
    clipped = dj.sample(params, KEY, clip=True)
    np.testing.assert_allclose([clipped.min((0, 1, 2)), clipped.max((0, 1, 2))], [low, high], 1e-5)
    dynamic = np.asarray(dj.sample(params, KEY, clip=dj.Threshold()))
    assert ((dynamic > low - 1e-3) & (dynamic < high + 1e-3)).all()


def test_editing_and_training_take_the_datas_units(uniform):
    array, path = uniform[0][:8], uniform[1]
    params, gappy, mask = model_of(path), uniform[0][:8].copy(), np.eye(8, dtype=bool)
    gappy[:, mask] = np.nan
    filled = np.asarray(dj.inpaint(params, KEY, gappy, mask, resamplings=1, steps=5))
    np.testing.assert_allclose(filled[:, ~mask], array[:, ~mask], rtol=1e-5)
    with pytest.raises(dj.InputError, match="NaN"):
        dj.invert(params, gappy)

    config = tiny_config(data__source=str(path), data__channels=2, network__dropout=0.0)
    state = dj.init_state(config, KEY)
    assert not state.config.data.flip and not state.ema.spec.sampling.clip
    state = dataclasses.replace(state, params=with_random_weights(state.params))
    bare = dataclasses.replace(state.params.spec, scaling=None)
    as_images = jax.tree.map(
        lambda p: dj.Params(p.weights, bare) if isinstance(p, dj.Params) else p,
        state,
        is_leaf=lambda p: isinstance(p, dj.Params),
    )
    standard = (array - uniform[0].mean((0, 1, 2))) / uniform[0].std((0, 1, 2))
    loss = jax.jit(lambda state, batch: dj.train_step(state, batch, None)[1]["loss"])
    assert loss(state, array) == pytest.approx(loss(as_images, (standard + 1) / 2).item(), rel=1e-4)


def test_fine_tuning_an_array_model_in_ones_own_loop_neither_flips_nor_clips(uniform, tmp_path):
    dj.export(base := model_of(uniform[1]), tmp_path)
    config = dj.open_config()
    config.train.init_from = str(tmp_path)
    state = jax.eval_shape(lambda: dj.init_state(config, KEY))
    assert state.ema.spec.scaling == base.spec.scaling
    assert not state.config.data.flip and not state.ema.spec.sampling.clip


def test_the_arrays_configs_sampler_keeps_the_power_at_every_scale(uniform):
    spec = dj.init(load_config("arrays", [f"--config.data.source={uniform[1]}"]), KEY).spec
    power = np.float32([0.01, 1, 100, 10_000])

    def exact(x, level):
        return x * level.signal * power / (level.signal**2 * power + level.noise**2)

    ends = spec.plan().run(exact, KEY, np.ones((1, 4), np.float32)).x
    np.testing.assert_allclose(ends[0] ** 2, power, rtol=0.02)
