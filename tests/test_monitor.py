"""When the host waits for the device, shown with steps that finish only when waited for."""

import contextlib
import time

import numpy as np
import pytest
from helpers import logged

from diffusion_jax.config import Train
from diffusion_jax.places import Place
from diffusion_jax.training.logs import Logs
from diffusion_jax.training.monitor import Dispatched, Monitor


@pytest.mark.parametrize(("step_seconds", "left_queued"), [(0.02, 24), (60, 2)])
def test_a_fast_device_is_not_waited_for_and_a_slow_one_is_not_buried(
    tmp_path, monkeypatch, step_seconds, left_queued
):
    waited, real_clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real_clock() + step_seconds * len(waited))

    class Loss(float):
        def is_ready(self):
            return False

        def __array__(self):
            waited.append(self)
            return np.array(float(self))

    with contextlib.closing(Logs(Place(tmp_path), 0)) as logs:
        monitor = Monitor(logs, Train(), 0)
        for step in range(1, 31):
            metrics = {"loss": Loss(step), "grad_norm": 1.0, "skipped_in_a_row": 0}
            monitor.add(Dispatched(step, metrics, {}))
        assert 30 - len(waited) == left_queued
        with monitor.paused():
            assert len(waited) == 30
    assert [(line["step"], line["loss"]) for line in logged(tmp_path)] == [(1, 1), (30, 16)]
    assert logged(tmp_path)[-1]["images_per_second"] <= 128 / step_seconds
