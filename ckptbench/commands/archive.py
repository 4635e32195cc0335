"""Saved results in files, folders and bucket prefixes: read them, and add to a history."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ckptbench.analysis.resultfile import MAX_RESULT_BYTES, NotAResultError, decode_results
from ckptbench.analysis.schema import Result
from ckptbench.commands.record.joining import joined
from ckptbench.commands.record.result import results_in
from ckptbench.errors import MissingError, Notice, UsageError
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, locate
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.textfile import check_writable, decode, read_text, safe_name, write_text
from ckptbench.units import format_size

if TYPE_CHECKING:
    from ckptbench.transfer.store import OpenStore


class Archive:
    """One file or object, or the `.json` files right inside one folder or prefix."""

    def __init__(self, place: str, request: Request, notice: Notice) -> None:
        self.target = locate(place, request)
        self._notice = notice
        self._path = Path(self.target.place) if self.target.kind.is_file_system else None
        self.name = place if self._path else self.target.shown

    @property
    def is_single(self) -> bool:
        if self._path and self._path.exists():
            return not self._path.is_dir()
        return _is_result_name(self.target.parent()[1])

    def read(self, *, missing_ok: bool = False) -> list[Result]:
        if self._path and not self._path.exists():
            if missing_ok:
                return []
            raise UsageError(f"{self.name} does not exist")
        if self._path and self._path.is_dir() and (recordings := results_in(self._path)):
            return recordings
        results = []
        documents = self._files(self._path) if self._path else self._objects()
        for name, text in documents:
            try:
                results += decode_results(text, name)
            except NotAResultError as error:
                if self.is_single:
                    raise
                self._notice(f"{error}; it is skipped")
        return results

    def check_recordable(self) -> None:
        if self.is_single:
            raise UsageError(f"{self.name} is one file, and a history is a folder or a prefix")
        if self._path:
            check_writable(self._path / "result.json")

    def add(self, run_id: str, text: str) -> str:
        """Store a result in a file of its own, so that several jobs can record at the same time."""
        key = f"{safe_name(run_id)}.json"
        if self._path:
            write_text(self._path / key, text)
        else:
            with _opened(self.target) as store:
                store.backend.publish(key, memoryview(text.encode()))
        return f"{self.name.rstrip('/')}/{key}"

    def _files(self, path: Path) -> Iterator[tuple[str, str]]:
        if not path.is_dir():
            yield self.name, read_text(path, MAX_RESULT_BYTES)
            return
        try:
            files = sorted(f for f in path.iterdir() if _is_result_name(f.name) and not f.is_dir())
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from None
        for file in files:
            yield str(Path(self.name) / file.name), read_text(file, MAX_RESULT_BYTES)

    def _objects(self) -> Iterator[tuple[str, str]]:
        folder, name = self.target.parent() if self.is_single else (self.target, "")
        with _opened(folder) as store:
            try:
                sizes = {name: store.backend.size(name)} if name else store.backend.listing("")
            except MissingError:
                raise UsageError(f"{self.name} does not exist") from None
            data = {key: b"" for key in sorted(sizes) if "/" not in key and _is_result_name(key)}

            def fetch(key: str) -> None:
                if sizes[key] > MAX_RESULT_BYTES:
                    limit = format_size(MAX_RESULT_BYTES)
                    raise UsageError(f"{store.backend.url(key)} is past the limit of {limit}")
                data[key] = store.read_bytes(key, sizes[key])

            store.workers.run(partial(fetch, key) for key in list(data))
        for key, content in data.items():
            yield store.backend.url(key), decode(content, store.backend.url(key))


def read_results(places: Sequence[str], request: Request, notice: Notice) -> list[Result]:
    """Read the results at some places, in the order given, and each run once."""
    results = []
    for place in places:
        archive = Archive(place, request, notice)
        if not (found := archive.read()):
            raise UsageError(f"{archive.name} holds no result")
        results += found
    return joined(_each_once(results, notice), notice)


def _each_once(results: Iterable[Result], notice: Notice) -> list[Result]:
    kept: dict[str, list[Result]] = {}
    for result in results:
        twins = kept.setdefault(result.run_id, [])
        if any(twin.cases == result.cases for twin in twins):
            notice(f"run {result.run_id} was given twice, and counts once")
        else:
            twins.append(result)
    return [result for twins in kept.values() for result in twins]


def _is_result_name(name: str) -> bool:
    return name.lower().endswith(".json") and not name.startswith(".")


@contextmanager
def _opened(target: Target) -> Iterator["OpenStore"]:
    from ckptbench.transfer.coordinator_store import coordinator_store, refusing

    with coordinator_store(target, TransferSettings()) as store, refusing(target):
        yield store
