"""The one exception for a user's mistake."""

from collections.abc import Collection


class InputError(ValueError):
    """A mistake that the user can mend. Its message names the cause and the remedy."""


def require_one_of(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
