"""Running tasks on several threads, with their results in order."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def run_in_threads[T](tasks: Iterable[Callable[[], T]], thread_count: int) -> Generator[T]:
    """Yield the result of each task in order. `tasks` is consumed in the caller's thread, slightly ahead.

    If `tasks` raises an error, the results of the earlier tasks are yielded first. Closing the generator, or an
    error in a task, cancels those that have not started.
    """
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="jopprl")
    pending: collections.deque[Future[T]] = collections.deque()
    iterator = iter(tasks)
    try:
        while True:
            try:
                task = next(iterator, None)
            except Exception:
                yield from (future.result() for future in pending)
                raise
            if task is None:
                break
            pending.append(pool.submit(task))
            if len(pending) >= 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
