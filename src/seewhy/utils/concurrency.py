"""Mapping a function over inputs on threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from seewhy.errors import UnreadableError


def count_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_default_workers() -> int:
    return min(count_cores(), 8)


def _is_mutable(item: object) -> bool:
    """The caller may reuse an array for the next frame, or pass one PIL image twice."""
    return not isinstance(item, str | bytes | os.PathLike)


def map_threaded[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int | None,
    prefetch: int,
    is_serial: Callable[[Item], bool] = _is_mutable,
) -> Generator[tuple[Item, Result | UnreadableError]]:
    """Yield each item with `function(item)`, or with the `UnreadableError` that it raised.

    At most `max(prefetch, workers)` results wait. The calling thread processes the items for which `is_serial`
    is true, and all items if `workers` is 0. Image decoders release the GIL, so threads scale without copies.
    """

    def call_function(item: Item) -> tuple[Item, Result | UnreadableError]:
        try:
            return item, function(item)
        except UnreadableError as error:
            return item, UnreadableError(str(error))  # without the traceback, whose frames hold the pixels

    workers = get_default_workers() if workers is None else workers
    if workers == 0:
        yield from map(call_function, items)
        return
    pending: deque[Future[tuple[Item, Result | UnreadableError]]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            if is_serial(item):
                pending.append(Future())
                pending[-1].set_result(call_function(item))
            else:
                pending.append(pool.submit(call_function, item))
            if len(pending) > max(prefetch, workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
