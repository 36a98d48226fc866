"""Mapping a function over a command's inputs on all cores. Nothing here imports PyTorch."""

import logging
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from seewhy.errors import OptionError, OutOfMemoryError, UnreadableError
from seewhy.utils.concurrency import count_cores, map_threaded

logger = logging.getLogger(__name__)


def map_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    get_name: Callable[[Item], str | None],
    workers: int | None,
    use_processes: bool = False,
) -> Iterator[tuple[Item, Result | UnreadableError]]:
    """Yield each item with its result, in order. An `UnreadableError` is logged as a warning and yielded.

    Items run on threads, so the caller must not modify them, and `function` should release the GIL. Otherwise
    pass `use_processes`: processes take a second to start, and `function` must be picklable.
    """
    if workers is not None and workers < 0:
        raise OptionError(f"workers is {workers}; give 0 or more, or None for one per core")
    workers = count_cores() if workers is None else workers
    with ExitStack() as stack:
        if use_processes and workers > 1:
            function = stack.enter_context(_run_in_processes(function, workers))
        results = map_threaded(function, items, workers=workers, prefetch=2 * workers, is_serial=lambda _: False)
        for item, result in stack.enter_context(closing(results)):
            if isinstance(result, UnreadableError):
                logger.warning("cannot read %s: %s", get_name(item) or "an image in memory", result)
            yield item, result


@contextmanager
def _run_in_processes(function: Callable, workers: int) -> Iterator[Callable]:
    """Yield a wrapper that calls `function` in a worker. Unlike multiprocessing, loky does not rerun __main__."""
    import loky

    env = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    initargs = (signal.SIGINT, signal.SIG_IGN)  # workers ignore Ctrl+C, which the parent handles
    with loky.ProcessPoolExecutor(workers, initializer=signal.signal, initargs=initargs, env=env) as pool:
        try:
            yield lambda item: pool.submit(function, item).result()
        except loky.BrokenProcessPool as error:
            raise OutOfMemoryError("a worker died, probably out of memory; use fewer workers") from error
