"""Randomness that is addressed, not consumed.

Every example has its own key, made from its index. So no result depends on the batch size, the
number of devices or a restart.
"""

import jax
from jax import Array
from jaxtyping import ArrayLike, Float, Int, Key

Keys = Key[Array, " batch"]


def example_keys(rng: Array, indices: Int[Array, " batch"]) -> Keys:
    return jax.vmap(jax.random.fold_in, (None, 0))(rng, indices)


def fold_each(keys: Keys, address: Int[ArrayLike, ""]) -> Keys:
    """The same examples' keys for one purpose, independent of those at any other address."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, address)


def split_each(keys: Keys, count: int) -> Key[Array, "count batch"]:
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


def normal_each(keys: Keys, shape: tuple[int, ...]) -> Float[Array, " batch *shape"]:
    return jax.vmap(lambda key: jax.random.normal(key, shape, "float32"))(keys)
