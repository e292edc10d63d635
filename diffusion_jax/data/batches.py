"""Which examples a step sees, and fetching them ahead of it."""

import collections
import functools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import Int

S = TypeVar("S")
T = TypeVar("T")


def batch_indices(seed: int, step: int, batch_size: int, count: int) -> Int[np.ndarray, " batch"]:
    """A step's slice of an endless run of shuffled epochs, so a resume needs only the step."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), count)
    return np.concatenate(
        [_shuffled(seed, epoch, count)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    )


def prefetched(
    fetch: Callable[[int], T], steps: Iterable[int], ahead: int = 4
) -> Generator[T, None, None]:
    """`map(fetch, steps)`, computed on another thread."""
    with ThreadPoolExecutor(1) as pool:
        yield from mapped_ahead(pool, fetch, steps, ahead)


def mapped_ahead(
    pool: Executor, function: Callable[[S], T], items: Iterable[S], ahead: int
) -> Generator[T, None, None]:
    """`pool.map`, but taking items only as results are asked for."""
    queue: collections.deque[Future[T]] = collections.deque()
    for item in items:
        queue.append(pool.submit(function, item))
        if len(queue) > ahead:
            yield queue.popleft().result()
    while queue:
        yield queue.popleft().result()


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng([seed, epoch]).permutation(count)
