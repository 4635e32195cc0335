"""Print the reference of options from their declarations. `make schema` runs this."""

import inspect
from collections.abc import Iterator
from importlib import import_module

from ckptbench.app import COMMANDS
from ckptbench.cli.command import Command
from ckptbench.options.option import Option, option_name
from ckptbench.options.values import FLAG

INTRODUCTION = """# Options

This page is generated from the code. An option whose value ends in `,...` takes a comma-separated
list. [Commands](commands.md) explains units and config files."""


def flag(field: str, option: Option) -> str:
    name = option_name(field)
    names = [option.short, f"--{name}", f"--no-{name}" if option.negatable else None]
    value = "" if option.kind is FLAG else f" {option.kind.metavar}{',...' * option.sweep}"
    return f"`{', '.join(filter(None, names))}{value}`"


def section(command: Command, of_run: dict[str, Option]) -> Iterator[str]:
    yield f"\n## {command.name}\n\n{inspect.getdoc(command.call)}\n"
    if command.argument:
        yield f"`{command.argument.metavar}`: {command.argument.help}\n"
    shared = [
        field
        for field, option in command.options.items()
        if field in of_run and of_run[field].help == option.help
    ]
    if own := [field for field in command.options if field not in shared]:
        yield "| Option | Meaning |\n|---|---|"
    for field in sorted(own, key=lambda field: command.options[field].group or ""):
        cells = flag(field, command.options[field]), command.options[field].help
        yield "| {} | {} |".format(*(cell.replace("|", "\\|") for cell in cells))
    if others := [field for field in of_run if field not in command.options]:
        if len(others) < len(shared):
            yield f"\nIt also takes the options of [`run`](#run), except {names_of(others)}."
        elif shared:
            yield f"\nIt also takes these options of [`run`](#run): {names_of(shared)}."
    elif shared:
        yield "\nIt takes all options of [`run`](#run)."


def names_of(fields: list[str]) -> str:
    return ", ".join(f"`--{option_name(field)}`" for field in fields)


def page() -> str:
    run, *others = (import_module(module).COMMAND for module in COMMANDS.values())
    lines = [INTRODUCTION, *section(run, {})]
    for command in others:
        lines += section(command, dict(run.options))
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


if __name__ == "__main__":
    print(page(), end="")
