"""Arrays kept under a hash of all that they depend on, so that none can go stale."""

import contextlib
import hashlib
import zipfile
from collections.abc import Callable

import numpy as np

from diffusion_jax import hosts
from diffusion_jax.errors import InputError
from diffusion_jax.files import replacing
from diffusion_jax.places import Place
from diffusion_jax.progress import say


class Parts:
    """Every host makes the same calls, and gets the same arrays. Only host 0 keeps them."""

    def __init__(self, folder: Place) -> None:
        self._folder, self._warned = folder, False

    def find(self, key: str) -> np.ndarray | None:
        """A damaged part counts as missing: the zip format has a checksum."""
        found, place = None, self._folder / f"{key}.npz"
        if hosts.is_leader():
            damage = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)
            with (
                contextlib.suppress(*damage),
                place.fetch().open("rb") as file,
                np.load(file) as stored,
            ):
                found = stored["part"]
                place.release()
        return hosts.from_leader(found)

    def keep(self, key: str, part: np.ndarray) -> np.ndarray:
        """A part only saves time, so a full disk does not end the work."""
        if hosts.is_leader():
            place = self._folder / f"{key}.npz"
            try:
                self._folder.local.mkdir(parents=True, exist_ok=True)
                with replacing(place.local) as partial, partial.open("wb") as file:
                    np.savez(file, part=part)
                place.publish()
                place.release()
            except (InputError, OSError) as error:
                if not self._warned:
                    say(f"Scoring goes on, though a part could not be kept for next time: {error}")
                self._warned = True
        return part

    def remembered(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        found = self.find(key)
        return self.keep(key, compute()) if found is None else found


def key_of(*causes: np.ndarray | object) -> str:
    hashed = hashlib.sha256()
    for cause in causes:
        if isinstance(cause, np.ndarray):
            hashed.update(np.ascontiguousarray(cause).data)
            cause = cause.shape, cause.dtype.str
        hashed.update(ascii(cause).encode() + b"\0")
    return hashed.hexdigest()[:32]
