"""How `--help` looks: the common options only, and none of Python's type names."""

from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

WORDS_AFTER_DASHES = "words after --"
HELP_ALL = "help_all"
"""The name of the parameter `--help-all`. A command that lists it has a short `--help`."""


def _untyped(parameters: list[Any]) -> list[Any]:
    for each in parameters:
        if isinstance(each, TyperArgument) or each.is_flag:
            vars(each)["display_type_rich"] = lambda ctx: None
    return parameters


def show_all_options(ctx: typer.Context, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        ctx.meta[HELP_ALL] = True
        typer.echo(ctx.get_help())
        ctx.exit()


class PlainCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[WORDS_AFTER_DASHES] = len(args) - args.index("--") - 1 if "--" in args else 0
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Options are hidden only here, so that the shell still completes them."""
        parameters: list[Any] = self.params
        is_short = any(each.name == HELP_ALL and not each.hidden for each in parameters)
        if is_short and HELP_ALL not in ctx.meta:
            for each in parameters:
                each.hidden = bool(each.rich_help_panel)
        super().format_help(ctx, formatter)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [
            "[OPTIONS]",
            *(p.metavar or "" for p in self.params if isinstance(p, TyperArgument)),
        ]


class PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))
