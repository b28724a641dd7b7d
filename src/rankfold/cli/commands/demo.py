"""`rankfold demo`."""

from pathlib import Path
from typing import Annotated

import typer

from rankfold.cli.console import check_output, say


def command(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PICTURE", help="PNG, SVG or PDF.")] = Path(
        "rankfold-demo.png"
    ),
    hide: Annotated[float, typer.Option(min=0.01, max=0.9, metavar="SHARE", help="Of the pixels.")] = 0.3,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the pixels.")] = 0,
) -> None:
    """Hide part of a real data set, recover it, and draw the result. Needs no input."""
    from rankfold.errors import check_choice

    check_choice("The picture's suffix", output.suffix.lower(), (".png", ".svg", ".pdf"))
    check_output(output)
    from rankfold.cli.demonstration import demonstrate

    typer.echo("\n".join(demonstrate(output, hide, seed)))
    say(f"Wrote {output}. Next, try a table of your own: rankfold fill TABLE.csv")
