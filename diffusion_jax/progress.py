"""Progress on standard output, which leaves standard error to errors."""

import os
import sys
import time

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10


class Progress:
    """A bar on a terminal; plain lines in a log file or a pipe."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._first = label, total, done
        self._shown = -1
        self._started = self._last_line = time.monotonic()
        self._layout = "{desc} {n:,}/{total:,} {bar} {remaining} left{postfix}"
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            bar_format=self._layout,
            file=sys.stdout,
            dynamic_ncols=True,
            disable=None,  # that is, off a terminal
        )

    def show(self, done: int, note: str = "", always: bool = False) -> None:
        now, repeated, self._shown = time.monotonic(), done == self._shown, done
        if not self._bar.disable:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
        elif always or (not repeated and (done == self._total or self._due(now))):
            self._last_line = now
            line = tqdm.format_meter(
                done,
                self._total,
                now - self._started,
                prefix=self._label,
                bar_format=self._layout.replace(" {bar}", ","),
                postfix=note,
                initial=self._first,
            )
            say(line)

    def _due(self, now: float) -> bool:
        return now - self._last_line > SECONDS_BETWEEN_LINES

    def close(self) -> None:
        self._bar.close()


def say(line: str) -> None:
    """Prints above any bar. Losing the reader, as when Ctrl-C ends a `tee`, must not lose a run."""
    try:
        tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
