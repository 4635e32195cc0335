"""A fixed set of threads that drain a sequence of jobs and stop at the first error."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

Job = Callable[[], object]


class Workers:
    def __init__(self, count: int) -> None:
        self.count = count
        self.pool = ThreadPoolExecutor(count, thread_name_prefix="io")

    def run(self, jobs: Iterable[Job]) -> None:
        """Threads pull jobs from one list, which costs far less than a future for each."""
        waiting = list(jobs)[::-1]
        errors: list[BaseException] = []

        def drain() -> None:
            while not errors:
                try:
                    job = waiting.pop()
                except IndexError:
                    return
                try:
                    job()
                except BaseException as error:
                    errors.append(error)

        helpers = [self.pool.submit(drain) for _ in range(min(self.count, len(waiting)) - 1)]
        drain()
        wait(helpers)
        if errors:
            raise errors[0]

    def on_each(self, job: Job) -> None:
        """Start every thread, and run a job on all of them at the same time."""
        together = threading.Barrier(self.count)
        self.run([lambda: (together.wait(), job())] * self.count)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
