"""A way to a store that can be cut, and mended on the same port."""

from contextlib import ExitStack

from ckptbench.runner.sandbox import free_port
from tests.support.link import behind_link


class Cable:
    """While it is cut, its open connections end and new ones are refused."""

    def __init__(self, target, **shape):
        self._far, self._shape = target, shape
        self._listen, self._stack = ("127.0.0.1", free_port()), ExitStack()

    def __enter__(self):
        self.mend()
        return self

    def __exit__(self, *_):
        self.cut()

    def mend(self):
        self.target = self._stack.enter_context(behind_link(self._far, self._listen, **self._shape))

    def cut(self):
        self._stack.close()
