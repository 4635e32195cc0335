"""What the commands that work from saved results share: read them, then print and export."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from ckptbench.cli import console
from ckptbench.cli.command import Argument
from ckptbench.errors import UsageError
from ckptbench.options.option import Option
from ckptbench.planning.request import REACH, Invocation, pick_options
from ckptbench.report.document import Block
from ckptbench.report.exports import Format, plan_exports
from ckptbench.report.formats.jsonfile import to_json

T = TypeVar("T")

RESULTS = Argument(
    "RESULT...", "Result files, or folders or bucket prefixes that hold them.", many=True
)


def shared_options(output_help: str) -> dict[str, Option]:
    table = pick_options(*REACH, "output", "json", "verbose")
    del table["backend"]  # It would apply to the result files too.
    return table | {"output": replace(table["output"], help=output_help)}


class Presenter(Generic[T]):
    def __init__(
        self,
        invocation: Invocation,
        formats: Sequence[Format[T]],
        inputs: Iterable[str],
        forced: Format[T] | None = None,
    ) -> None:
        self._json = invocation.json
        self.exports = plan_exports(invocation.output, formats, forced)
        read = {Path(place).expanduser().resolve() for place in inputs}
        for export in self.exports:
            path = export.path.resolve()
            if path in read or (path.parent in read and path.exists() and _is_result(path)):
                raise UsageError(f"-o {export.path} would overwrite a result that is being read")

    def present(self, value: T, page: Callable[[T], Iterable[Block]]) -> None:
        if self._json:
            console.write(to_json(value))
        else:
            console.show(page(value))
        self.export(value)

    def export(self, value: T) -> None:
        for export in self.exports:
            export.write(value)
            console.tell("saved", str(export.path))


def _is_result(path: Path) -> bool:
    return path.suffix.lower() == ".json" and b'"schema_version"' in path.read_bytes()
