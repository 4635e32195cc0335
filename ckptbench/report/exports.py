"""The files that `-o` names, each with its format."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ckptbench.errors import UsageError, unknown_name
from ckptbench.report.document import Block
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.report.formats.markdown import to_markdown
from ckptbench.textfile import check_writable, parse_json, read_text, write_text

T = TypeVar("T")

_ALIASES = {"markdown": "md", "prometheus": "prom", "perfetto": "trace", "xml": "junit"}


@dataclass(frozen=True)
class Format(Generic[T]):
    name: str
    render: Callable[[T], str]
    endings: tuple[str, ...] = ()
    merges: bool = False
    """Its JSON object is merged into the one that the file holds."""


@dataclass(frozen=True)
class Export(Generic[T]):
    format: Format[T]
    path: Path

    def write(self, value: T) -> None:
        text = self.format.render(value)
        if self.format.merges:
            text = json.dumps(self.existing() | json.loads(text), indent=1) + "\n"
        write_text(self.path, text)

    def existing(self) -> dict[str, object]:
        text = read_text(self.path) if self.path.is_file() else ""
        document = parse_json(text, str(self.path)) if text.strip() else {}
        if not isinstance(document, dict) or "schema_version" in document:
            raise UsageError(f"cannot merge into {self.path}: it is no JSON object of metrics")
        return document


def page_formats(page: Callable[[T], Iterable[Block]]) -> tuple[Format[T], ...]:
    """Make the JSON and Markdown formats of a command that has a page."""
    markdown = Format[T]("md", lambda value: to_markdown(page(value)), (".md",))
    return Format("json", to_json, (".json",)), markdown


def format_named(typed: str, formats: Sequence[Format[T]]) -> Format[T]:
    if not (found := _named(typed, formats)):
        raise unknown_name("format", typed, [each.name for each in formats])
    return found


def plan_exports(
    typed: Sequence[str], formats: Sequence[Format[T]], forced: Format[T] | None = None
) -> list[Export[T]]:
    """Read each `FILE` or `FORMAT=FILE`, and refuse now what could not be written later."""
    exports: dict[Path, Export[T]] = {}
    for text in typed:
        name, _, rest = text.partition("=")
        named = _named(name, formats) if rest else None
        path = Path(rest if named else text).expanduser()
        export = Export(named or forced or _by_ending(path, formats), path)
        check_writable(path)
        if export.format.merges:
            export.existing()
        if exports.setdefault(path.absolute(), export).format is not export.format:
            raise UsageError(f"-o names {path} for two formats")
    return list(exports.values())


def _named(typed: str, formats: Sequence[Format[T]]) -> Format[T] | None:
    name = typed.strip().lower().replace("_", "-")
    return next((each for each in formats if each.name == _ALIASES.get(name, name)), None)


def _by_ending(path: Path, formats: Sequence[Format[T]]) -> Format[T]:
    endings = {ending: each for each in formats for ending in each.endings}
    if fitting := [ending for ending in endings if path.name.lower().endswith(ending)]:
        return endings[max(fitting, key=len)]
    raise UsageError(
        f"-o {path}: the name must end in {', '.join(endings)}; or write -o FORMAT=FILE, with "
        f"one of {', '.join(each.name for each in formats)}"
    )
