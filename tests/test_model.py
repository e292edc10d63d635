"""`dj.sample` and `dj.loss`, as other programs call them."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import ROOT, flat, normal, tiny_config

import diffusion_jax as dj
from diffusion_jax import parallel
from diffusion_jax.generation import generate
from diffusion_jax.recipes import read_config

KEY = jax.random.key(1)


def test_sample_needs_only_params_and_a_key(params):
    images = dj.sample(params, KEY)
    assert images.shape == (16, 8, 8, 3) and images.dtype == np.float32
    assert images.min() >= 0 and images.max() <= 1 and not np.allclose(images[0], images[1])
    np.testing.assert_array_equal(images, dj.sample(params, jax.random.PRNGKey(1)))
    assert not np.allclose(images, dj.sample(params, jax.random.key(2)))


def test_a_sample_is_the_same_in_any_batch_and_on_any_devices(params):
    many = dj.sample(params, KEY, num_samples=64, steps=22)
    np.testing.assert_allclose(dj.sample(params, KEY, 8, steps=22), many[:8], atol=1e-4)
    plan, progress = params.spec.plan(steps=22), []
    batches = list(generate(parallel.whole_mesh(), params, KEY, 13, plan, 8, progress.append))
    assert [len(batch) for batch in batches] == [8, 5]
    np.testing.assert_allclose(np.concatenate(batches), many[:13], atol=1e-4)
    assert progress == sorted(progress) and len(progress) > 10 and progress[-1] == 1


def test_sample_works_under_the_callers_transformations(params):
    keys = jax.random.split(KEY, 4)
    expected = np.stack([dj.sample(params, key) for key in keys])
    np.testing.assert_allclose(jax.jit(dj.sample)(params, keys[0]), expected[0], atol=1e-4)
    for mapped in (jax.vmap(dj.sample, (None, 0)), jax.pmap(dj.sample, in_axes=(None, 0))):
        np.testing.assert_allclose(mapped(params, keys), expected, atol=1e-4)


def test_a_second_call_compiles_nothing(params, caplog):
    dj.sample(params, KEY, 2, sampler=dj.UniPC(2), steps=4)
    other, key = jax.tree.map(lambda w: w * 2, params), jax.random.key(5)
    with jax.log_compiles():
        dj.sample(other, key, 2, sampler=dj.UniPC(2), steps=4)
    assert not caplog.records


def test_the_gradient_of_a_sample_is_right_and_its_memory_does_not_grow_with_the_steps(params):
    def brightness(noise, steps):
        return dj.sample(params, KEY, sampler="unipc", steps=steps, noise=noise).mean()

    noise, direction = normal(0, 1, 8, 8, 3), normal(1, 1, 8, 8, 3)
    gradient = jax.jit(jax.grad(brightness), static_argnums=1)
    few, many = (gradient.lower(noise, steps).compile() for steps in (4, 104))
    growth = many.memory_analysis().temp_size_in_bytes - few.memory_analysis().temp_size_in_bytes
    assert growth / 100 < 8 * noise.nbytes  # the sampler's state; the activations are 100 times it
    up, down = (brightness(noise + d * direction, 4) for d in (1e-4, -1e-4))
    assert np.vdot(few(noise), direction) == pytest.approx(float(up - down) / 2e-4, rel=0.1)


def test_defaults_follow_the_model_but_never_starve_the_ancestral_sampler():
    spec = read_config(tiny_config(sampling__sampler="unipc", sampling__steps=12)).spec
    steps = [spec.plan(name).levels.num_steps for name in (None, "ddim", "ancestral")]
    assert steps == [12, 12, 1000] and spec.plan(clip=False).threshold is None


def test_ddim_from_given_noise_is_the_public_equations_in_a_loop(params):
    noise = x = normal(0, 2, 8, 8, 3)
    schedule = dj.linear_schedule()
    for t, t_prev in [(999, 666), (666, 332), (332, None)]:
        x0 = np.clip(dj.predict_x0(schedule, x, t, dj.predict_noise(params, x, t)), -1, 1)
        alpha_bar = schedule.alphas_cumprod[t]
        eps = (x - np.sqrt(alpha_bar) * x0) / np.sqrt(1 - alpha_bar)
        x = x0 if t_prev is None else dj.q_sample(schedule, x0, t_prev, eps)
    for sampler in ("ddim", dj.DDIM()):
        images = dj.sample(params, KEY, sampler=sampler, steps=3, noise=noise)
        np.testing.assert_allclose(images, (x + 1) / 2, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": "euler"}, "ancestral, ddim"),
        ({"steps": 0}, "from 1 to 1000"),
        ({"steps": 1001}, "from 1 to 1000"),
        ({"sampler": "fitted", "steps": 7}, "--mode=fit_sampler .* --steps=7"),
        ({"noise": np.zeros((0, 8, 8, 3))}, "shape"),
        ({"noise": [0.0]}, "must be an array"),
        ({"num_samples": 0}, "at least 1"),
        ({"noise": np.zeros((2, 3, 8, 8))}, r"\(batch, 8, 8, 3\)"),
        ({"noise": np.zeros((2, 8, 8, 3)), "num_samples": 3}, "holds 2"),
    ],
)
def test_sample_refuses_bad_arguments(params, arguments, message):
    with pytest.raises(dj.InputError, match=message):
        dj.sample(params, KEY, **arguments)


@pytest.mark.parametrize("sampler", ["ancestral", "ddim", "unipc"])
def test_sample_stays_float32_when_the_caller_enables_float64(params, sampler):
    with jax.enable_x64():
        assert dj.sample(params, KEY, 1, sampler=sampler).dtype == np.float32


def test_loss_refuses_unscaled_pixels(params):
    with pytest.raises(dj.InputError, match="floats"):
        dj.loss(params, KEY, np.zeros((1, 8, 8, 3), np.uint8))


def test_a_traced_bad_timestep_gives_nan(params):
    assert np.isnan(jax.jit(dj.predict_noise)(params, normal(0, 1, 8, 8, 3), 1000)).all()


def test_losses_of_a_network_that_outputs_zero_have_their_closed_forms():
    zero = dj.init(tiny_config(), KEY)
    x0, schedule = np.full((2048, 8, 8, 3), 0.5, np.float32), dj.linear_schedule()
    assert dj.loss(zero, KEY, x0) == pytest.approx(1, rel=0.01)
    mean_weight = dj.kl_weight(schedule, np.arange(1000)).mean().item()
    assert dj.loss(zero, KEY, x0, kind="kl") == pytest.approx(mean_weight, rel=0.1)

    diffusion = dataclasses.replace(zero.spec.diffusion, prediction="v")
    zero_v = dj.Params(zero.weights, dataclasses.replace(zero.spec, diffusion=diffusion))
    v_squared = np.mean(schedule.alphas_cumprod + (1 - schedule.alphas_cumprod) * 0.25).item()
    assert dj.loss(zero_v, KEY, x0, kind="v") == pytest.approx(v_squared, rel=0.03)


def test_loss_has_dropout_only_when_asked_and_gradients_are_params(params):
    x0 = np.tanh(normal(0, 4, 8, 8, 3))
    assert dj.loss(params, KEY, x0) != dj.loss(params, KEY, x0, dropout=True)
    grads = jax.jit(jax.grad(dj.loss))(params, KEY, x0)
    assert grads.spec == params.spec and np.isfinite(flat(grads)).all() and np.any(flat(grads))


def test_importing_touches_no_device_and_nothing_heavy():
    program = """
import sys
import diffusion_jax as dj
assert "jax" not in sys.modules
dj.sample, dj.loss, dj.train_step, dj.linear_schedule()
assert not {"tensorflow", "tensorflow_datasets", "orbax", "torch"} & set(sys.modules)
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
