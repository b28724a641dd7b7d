"""`rankfold reproduce`: rerun the papers' experiments."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from rankfold.cli.console import check_outputs, say
from rankfold.errors import InputError, check_choice


def command(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="All, if none is named.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Folder for figures and tables.")] = Path("reproduced"),
    full: Annotated[bool, typer.Option("--full", help="Use the authors' sizes: hours, not minutes.")] = False,
    chlorine: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The chlorine table, for that experiment.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="List the experiments and stop.")] = False,
) -> None:
    """Rerun the papers' experiments as figures and tables. Exits with 1 if a claim does not hold."""
    from rankfold.experiments import catalog
    from rankfold.experiments.outcome import Options, Skipped

    names = [name.replace("_", "-") for name in names or catalog.names()]
    for name in names:
        check_choice("The experiment", name, catalog.names())
    if list_only:
        for name in names:
            typer.echo(f"{name:<{max(map(len, names))}}  {catalog.description(name).splitlines()[0]}")
        return
    if output.exists() and not output.is_dir():
        raise InputError(f"Cannot write into {output}: it is a file. Name a folder.")
    if chlorine:
        targets = [output / f"{name}{suffix}" for name in names for suffix in catalog.SUFFIXES]
        check_outputs(targets if output.is_dir() else [], chlorine)

    verdicts = []
    for name in names:
        typer.echo(f"{name}: {catalog.description(name).splitlines()[0]}")
        began = time.perf_counter()
        try:
            claims = catalog.reproduce(name, output, Options(full=full, chlorine=chlorine))
        except Skipped as reason:
            typer.echo(f"  skipped  {reason}")
            continue
        for claim in claims:
            typer.echo(f"  {'held' if claim.held else 'FAILED':<7}  {claim.statement} ({claim.evidence})")
        say(f"  wrote {output / name}.png, .csv and .md after {time.perf_counter() - began:.1f} s")
        verdicts += [claim.held for claim in claims]
    typer.echo(f"{sum(verdicts)} of {len(verdicts)} claims held.")
    if not all(verdicts):
        sys.exit(1)
