"""`metrics.jsonl` and TensorBoard events."""

import collections
import contextlib
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path

from PIL import Image
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from diffusion_jax.files import replacing
from diffusion_jax.places import Place

METRICS = "metrics.jsonl"
MAX_EVENT_BYTES = 4_000_000  # in one file, since a bucket must be sent all of it each time


class Logs:
    """Opening them drops what was logged after `step`, since those steps will be taken again."""

    def __init__(self, workdir: Place, step: int) -> None:
        self.metrics = workdir / METRICS
        kept = [line for logged, line in _lines(workdir) if logged <= step]
        with replacing(self.metrics.local) as partial:
            partial.write_bytes(b"".join(kept))
        self._workdir = workdir
        self._unpublished: collections.deque[Place] = collections.deque()  # the last is open
        self._open_events()
        self._write_event(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        # JSON has no NaN.
        valid = {name: value if math.isfinite(value) else None for name, value in scalars.items()}
        with self.metrics.local.open("a") as file:
            file.write(json.dumps({"step": step, **valid}) + "\n")
        values = [Summary.Value(tag=k, simple_value=v) for k, v in valid.items() if v is not None]
        self._write_event(step, summary=Summary(value=values))

    def write_picture(self, step: int, path: Path) -> None:
        with Image.open(path) as png:
            image = Summary.Image(
                height=png.height, width=png.width, encoded_image_string=path.read_bytes()
            )
        self._write_event(step, summary=Summary(value=[Summary.Value(tag="samples", image=image)]))
        if self._unpublished[-1].local.stat().st_size > MAX_EVENT_BYTES:
            self._events.close()
            self._open_events()

    def publish(self) -> None:
        self.metrics.publish()
        while len(self._unpublished) > 1:
            self._unpublished[0].publish()
            self._unpublished.popleft()
        self._unpublished[0].publish()

    def close(self) -> None:
        self._events.close()
        self.publish()

    def _open_events(self) -> None:
        """Not `SummaryWriter`, which blocks for ever once its thread has met a full disk."""
        suffix = f".{time.time_ns()}"
        self._events = EventsWriter(str(self._workdir.local / "events"), suffix)
        (made,) = self._workdir.local.glob(f"events.*{suffix}")
        self._unpublished.append(self._workdir / made.name)

    def _write_event(self, step: int, **contents: object) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **contents))
        self._events.flush()


def last_logged_step(workdir: Place) -> int:
    return max((step for step, _ in _lines(workdir)), default=0)


def _lines(workdir: Place) -> list[tuple[int, bytes]]:
    """Each with its step, but for any that a kill or a full disk cut short."""
    path, whole = (workdir / METRICS).fetch(), []
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):
                whole.append((int(json.loads(line)["step"]), line))
    return whole
