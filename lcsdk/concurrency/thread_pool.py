"""A thread pool that remains usable after the main thread has returned.

`ThreadPoolExecutor` rejects work from then on, which breaks programs with one thread per camera.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")
ReturnValue = TypeVar("ReturnValue")


class ThreadPool:
    def __init__(self, max_workers: int, name: str) -> None:
        self._max_workers, self._name, self._is_closed = max_workers, name, False
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any] | None]
        self._jobs = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, call: Callable[[Item], ReturnValue], item: Item) -> Future[ReturnValue]:
        future: Future[ReturnValue] = Future()
        self._jobs.put((future, call, item))
        if len(self._threads) < self._max_workers:
            # A daemon, so that an abandoned iterator does not block interpreter exit.
            thread = threading.Thread(target=self._run_worker, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        """Wait for the running jobs, and discard the queued ones."""
        self._is_closed = True
        for _ in range(self._max_workers):
            self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the GC may call this in a worker
                thread.join()

    def _run_worker(self) -> None:
        while (job := self._jobs.get()) and not self._is_closed:
            future, call, item = job
            try:
                future.set_result(call(item))
            except BaseException as error:  # re-raised by `future.result()`
                future.set_exception(error)
