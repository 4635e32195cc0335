"""Keep Python's type names, which newer releases of typer show, out of `--help`."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

WORDS_AFTER_DASHES = "words after --"


def _untyped(parameters: list[Any]) -> list[Any]:
    for each in parameters:
        if isinstance(each, TyperArgument) or each.is_flag:
            vars(each)["display_type_rich"] = lambda ctx: None
    return parameters


class PlainCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[WORDS_AFTER_DASHES] = len(args) - args.index("--") - 1 if "--" in args else 0
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [
            "[OPTIONS]",
            *(p.metavar or "" for p in self.params if isinstance(p, TyperArgument)),
        ]


class PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))
