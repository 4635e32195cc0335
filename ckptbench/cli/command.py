"""Turn a function and its table of options into a command, with the one exit for errors."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import typer

from ckptbench.cli import console
from ckptbench.cli.helptext import HELP_ALL, WORDS_AFTER_DASHES, PlainCommand, show_all_options
from ckptbench.cli.signals import handle_signals
from ckptbench.errors import BUG_EXIT_CODE, exit_code_of, message_of
from ckptbench.options.option import Option, option_name
from ckptbench.options.values import FLAG
from ckptbench.redaction import redact

Raw = dict[str, object]


class Argument(NamedTuple):
    metavar: str
    help: str
    many: bool = False
    optional: bool = False
    """It is a command that must follow `--`, as a stray word is more likely a mistake."""


@dataclass(frozen=True)
class Command:
    name: str
    call: Callable[..., int]
    """Takes the argument, if there is one, and the raw options. Its docstring is the help."""
    options: Mapping[str, Option]
    argument: Argument | None = None
    examples: tuple[str, ...] = ()
    most_needed: tuple[str, ...] = ()
    """If there are any, `--help` shows only these options, and `--help-all` the others too."""
    runs_a_job: bool = False
    """Its argument is a command, which gets the signals and all options after its first word."""

    def add_to(self, app: typer.Typer, purpose: str) -> None:
        def callback(context: typer.Context, **given: Any) -> None:
            del given[HELP_ALL]
            strays = context.args
            if self.argument and self.argument.optional:
                words = given["argument"] or []
                strays = words[: len(words) - context.meta[WORDS_AFTER_DASHES]]
                given["argument"] = words[len(strays) :]
            # After a pair that lacks its `=`, a stray word may be a secret. That pair is named.
            if strays and all("=" in pair for pair in given.get("storage_option") or ()):
                context.fail(f"Unexpected argument: {redact(strays[0])}")
            raise typer.Exit(self._invoke(given))

        parameters = [_option(field, option) for field, option in self._grouped_options().items()]
        parameters.append(_help_all(is_listed=bool(self.most_needed)))
        if self.argument:
            metavar, about, many, optional = self.argument
            usual = None if optional else ...
            default = typer.Argument(usual, metavar=metavar, help=about, show_default=False)
            parameters.insert(0, _parameter("argument", list[str] if many else str, default))
        parameters.insert(0, _parameter("context", typer.Context, inspect.Parameter.empty))
        callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        callback.__annotations__ = {each.name: each.annotation for each in parameters}
        examples = "\n\n".join(f"$ ckptbench {self.name} {example}" for example in self.examples)
        # Typer would keep the docstring's line breaks, whatever the terminal's width.
        paragraphs = (inspect.getdoc(self.call) or "").split("\n\n")
        text = "\n\n".join(paragraph.replace("\n", " ") for paragraph in paragraphs)
        lenient = {"allow_extra_args": True, "allow_interspersed_args": not self.runs_a_job}
        app.command(
            self.name,
            cls=PlainCommand,
            help=text,
            epilog=examples,
            context_settings=lenient,
            rich_help_panel=purpose,
        )(callback)

    def _grouped_options(self) -> dict[str, Option]:
        """The most needed come first, and they alone are in no group."""
        if not self.most_needed:
            return dict(self.options)
        leading = {field: replace(self.options[field], group=None) for field in self.most_needed}
        return leading | {
            field: replace(option, group=option.group or "Other")
            for field, option in self.options.items()
            if field not in leading
        }

    def _invoke(self, given: dict[str, Any]) -> int:
        arguments = [given.pop("argument")] if self.argument else []
        raw: Raw = {field: value for field, value in given.items() if value not in (None, [])}
        for field, value in raw.items():
            if self.options[field].sweep and isinstance(value, list):
                raw[field] = ",".join(value)
        if not self.runs_a_job:
            handle_signals()
        try:
            return console.checked(self.call(*arguments, raw))
        except (Exception, KeyboardInterrupt) as error:
            if given.get("verbose"):
                console.tell("", "".join(traceback.format_exception(error)))
            code = exit_code_of(error)
            hint = " (--verbose shows where)" if code == BUG_EXIT_CODE else ""
            console.error(message_of(error) + hint)
            return code


def _option(field: str, option: Option) -> inspect.Parameter:
    name = option_name(field)
    flags = [f"--{name}/--no-{name}" if option.negatable else f"--{name}"]
    default = typer.Option(
        None,
        *flags,
        *filter(None, [option.short]),
        metavar=(option.kind.metavar + (",..." if option.sweep else "")) or " ",
        help=option.help,
        show_default=False,
        rich_help_panel=option.group,
    )
    if option.kind is FLAG:
        return _parameter(field, bool | None, default)
    if option.repeat or option.sweep:
        return _parameter(field, list[str] | None, default)
    return _parameter(field, str | None, default)


def _help_all(*, is_listed: bool) -> inspect.Parameter:
    default = typer.Option(
        False,
        "--help-all",
        help="Show all options and exit.",
        is_eager=True,
        callback=show_all_options,
        hidden=not is_listed,
    )
    return _parameter(HELP_ALL, bool, default)


def _parameter(name: str, kind: object, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
