import threading

import numpy as np
import pytest
from helpers import write_images
from hypothesis import given
from hypothesis import strategies as st

import diffusion_jax as dj
from diffusion_jax.data.batches import batch_indices
from diffusion_jax.data.holding_out import hold_out
from diffusion_jax.data.lookahead import prefetched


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


def as_set(dataset):
    return {example.tobytes() for example in dataset[:]}


def test_new_files_never_move_a_trained_on_image_into_the_held_out_ones(tmp_path):
    write_images(tmp_path / "m", 30)
    everything = dj.open_dataset(tmp_path)
    trained, held = map(as_set, hold_out(everything, 10))
    assert len(held) == 10 and trained | held == as_set(everything) and not trained & held
    write_images(tmp_path / "a", 30, seed=1)
    write_images(tmp_path / "rare", 9, seed=2)
    _, held_now = hold_out(dj.open_dataset(tmp_path), 10)
    assert as_set(held_now) - held and not as_set(held_now) & trained
    assert 2 not in held_now.labels
    with pytest.raises(dj.InputError, match="held_out is 30"):
        hold_out(everything, 30)
