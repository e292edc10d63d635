"""The one exception for a user's mistake."""

import errno
from collections.abc import Collection
from numbers import Integral


class InputError(ValueError):
    """A mistake that the user can mend. Its message names the cause and the remedy."""


def require_one_of(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")


def require_count(what: str, value: object, most: int | None = None, least: int = 1) -> int:
    if isinstance(value, Integral) and least <= int(value) <= (most or int(value)):
        return int(value)
    span = f", at least {least}" if most is None else f" from {least} to {most}"
    raise InputError(f"{what} must be a whole number{span}, not {value!r}")


def error_line(error: object) -> str:
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    remedy = "; make room, and run the same command again" if full else ""
    return " ".join(["error:", *str(error).split()]) + remedy


def gist(error: BaseException) -> str:
    """A library's message in one line. TensorStore adds pages of context in square brackets."""
    return str(error).strip().split("\n")[0].split(" [")[0][:200] or type(error).__name__
