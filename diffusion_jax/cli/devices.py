"""Running a mode on every host's devices, and ending it when one of them fails."""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

import jax

from diffusion_jax import hosts
from diffusion_jax.cli.compilation_cache import enable_compilation_cache
from diffusion_jax.cli.flags import HOST_TIMEOUT
from diffusion_jax.errors import InputError, error_line, gist


@contextlib.contextmanager
def on_all_hosts(flags: argparse.Namespace, to_save_memory: str) -> Iterator[None]:
    given = flags.coordinator, flags.num_hosts, flags.host_id
    hosts.join(
        hosts.Coordinator(*given) if flags.coordinator else None, flags.host_timeout or HOST_TIMEOUT
    )
    # Only host 0 would fill its own cache, and GPU hosts that compile wait for one that does not.
    if alone := hosts.count() == 1:
        enable_compilation_cache()
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(sys.stdout if hosts.is_leader() else nowhere),
    ):
        try:
            with naming_lack_of_memory(to_save_memory):
                yield
        except BaseException as error:
            if alone or isinstance(error, hosts.SharedError):
                raise
            _report(error)
            # An orderly exit would wait for the others, which are waiting for this host.
            os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)


@contextlib.contextmanager
def naming_lack_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        raise InputError(f"the device ran out of memory ({gist(error)}); {remedy}") from None


def _report(error: BaseException) -> None:
    if isinstance(error, InputError | OSError):
        print(error_line(error), file=sys.stderr)
    elif isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error):
        lost = f"a device failed, or another host was lost ({gist(error)}); run the command again"
        print(error_line(lost), file=sys.stderr)
    elif not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
    sys.stderr.flush()
