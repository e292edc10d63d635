"""JAX's persistent compilation cache, so that a restart does not compile again."""

import jax

from diffusion_jax.files import cache_folder


def enable_compilation_cache() -> None:
    # Never in a workdir: the cache holds machine code, and workdirs are passed around.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
