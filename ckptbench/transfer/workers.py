"""A fixed set of threads that drain a sequence of tasks and stop at the first error."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

Task = Callable[[], object]


class Workers:
    def __init__(self, count: int) -> None:
        self.count = count
        self.pool = ThreadPoolExecutor(count, thread_name_prefix="io")

    def run(self, tasks: Iterable[Task], most_threads: int | None = None) -> None:
        """Run tasks. The threads pull them from one list, which costs less than a future each."""
        waiting = list(tasks)[::-1]
        errors: list[BaseException] = []

        def drain() -> None:
            while not errors:
                try:
                    task = waiting.pop()
                except IndexError:
                    return
                try:
                    task()
                except BaseException as error:
                    errors.append(error)

        threads = min(self.count, len(waiting), most_threads or self.count)
        helpers = [self.pool.submit(drain) for _ in range(threads - 1)]
        drain()
        wait(helpers)
        if errors:
            raise errors[0]

    def on_each(self, task: Task) -> None:
        """Start every thread, and run a task on all of them at the same time."""
        together = threading.Barrier(self.count)
        self.run([lambda: (together.wait(), task())] * self.count)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
