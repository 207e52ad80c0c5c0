"""Flags that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

OptionFlags = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="NAME.KEY=VALUE", help="Set a method's option. See `bkdbench list NAME`."),
]
PresetFlag = Annotated[
    str | None, typer.Option(metavar="quick|paper", help="Models and sample sizes. [default: paper with CUDA]")
]
DeviceFlag = Annotated[str | None, typer.Option(metavar="D", help="cpu, mps, cuda or cuda:N. [default: the best]")]
PrecisionFlag = Annotated[str | None, typer.Option(metavar="fp32|bf16", help="[default: bf16 on a GPU that has it]")]
WandbFlag = Annotated[str | None, typer.Option(metavar="PROJECT", help="Log the run to Weights & Biases.")]
SeedFlag = Annotated[int, typer.Option(help="Decides each row's random choices.")]
TextFile = Annotated[Path, typer.Argument(metavar="FILE", help="A .txt with one text a line, or a table.")]
TextColumnFlag = Annotated[str | None, typer.Option(metavar="C", help="A table's text column, by name or number.")]
LabelColumnFlag = Annotated[str | None, typer.Option(metavar="C", help="Its label column, by name or number.")]


class SeveralValues(TyperCommand):
    """Reads `--datasets a b` as `--datasets a --datasets b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        several = {name for param in self.params if getattr(param, "multiple", False) for name in param.opts}
        spread: list[str] = []
        flag = None
        for arg in args:
            if arg.startswith("-") and not arg[1:2].isdigit():
                flag = name if (name := arg.partition("=")[0]) in several else None
            elif flag and spread[-1] != flag:
                spread.append(flag)
            spread.append(arg)
        return super().parse_args(ctx, spread)


@contextmanager
def trackers(wandb: str | None) -> Iterator[list[object]]:
    """The plugins that `--wandb` asks for."""
    if wandb is None:
        yield []
        return
    from bkdbench.tracking import Wandb

    with Wandb(wandb) as tracker:
        yield [tracker]


def parse_options(flags: list[str] | None) -> dict[str, dict[str, str]]:
    from bkdbench.api import InputError

    options: dict[str, dict[str, str]] = {}
    for flag in flags or []:
        path, equals, value = flag.partition("=")
        name, dot, key = path.rpartition(".")
        if not (equals and dot):
            raise InputError(f"'{flag}' is not of the form NAME.KEY=VALUE, such as badnet.count=2.")
        options.setdefault(name, {})[key.replace("-", "_")] = value
    return options
