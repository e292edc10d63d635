"""Holding Ctrl-C, a hang-up and notices of preemption back until the trainer has saved."""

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

    stops = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]
    # One that is ignored, as under nohup, stays so.
    before = {s: signal.signal(s, note) for s in stops if signal.getsignal(s) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
