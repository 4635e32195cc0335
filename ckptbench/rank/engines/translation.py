"""Turn the exceptions of frameworks, of gloo and of a user's engine into ours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


@contextmanager
def translating(kind: type[E], translate: Callable[[E], BaseException | None]) -> Iterator[None]:
    """Raise what `translate` makes of an exception of this kind, with that one as its cause.

    Where `translate` returns `None`, the exception passes unchanged.
    """
    try:
        yield
    except kind as error:
        translated = translate(error)
        if translated is None:
            raise
        raise translated from error


def errors_by_rank(checkpoint_exception: Any) -> dict[int, BaseException]:
    """Unpack the exception that DCP raises on all ranks into the error of each rank that failed."""
    return {rank: error for rank, (error, _) in checkpoint_exception.failures.items()}


def on_one_line(error: BaseException, most_characters: int) -> str:
    """Join an exception's message into one line, and cut it off at that length."""
    return " ".join(str(error).split())[:most_characters]
