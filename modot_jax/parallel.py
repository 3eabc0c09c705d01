"""Parallel `map` that keeps the order of its items and uses bounded memory."""

import collections
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor


def get_cpu_count() -> int:
    """Returns the number of CPUs in the affinity mask of this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_threads: int = 32
) -> Iterator[Result]:
    """Maps a `function` that releases the GIL (decoders, NumPy, Numba) over `items`."""
    thread_count = min(get_cpu_count(), max_threads)
    return _map_in_order(ThreadPoolExecutor(thread_count), thread_count, function, items)


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], process_count: int
) -> Iterator[Result]:
    """Maps a picklable `function` over `items`, in this process if `process_count` is 1."""
    if process_count == 1:
        return map(function, items)
    pool = ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"), init_worker)
    return _map_in_order(pool, process_count, function, items)


def init_worker() -> None:
    """Makes a worker process ignore SIGINT, and exit when its parent exits."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def _map_in_order[Item, Result](
    pool: Executor, worker_count: int, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
