"""Holding Ctrl-C and SIGTERM back until the trainer has saved."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType


class Interrupted(Exception):
    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step:,}. The same command resumes.")
        self.exit_status = 128 + signal_number  # as a shell reports it


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of signals received so far.

    A repeat is held back too, since launchers such as `uv run` pass on a signal that the terminal
    has already delivered.
    """
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
