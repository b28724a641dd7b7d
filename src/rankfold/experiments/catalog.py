"""Finding the experiments, and running one into a folder."""

import csv
import inspect
import pkgutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from rankfold.base.atomic import replacing
from rankfold.errors import check_choice
from rankfold.experiments import subjects
from rankfold.experiments.figures import add_legends
from rankfold.experiments.outcome import Claim, Options, Outcome
from rankfold.kernels.threads import using_threads

SUFFIXES = (".png", ".csv", ".md")


def names() -> list[str]:
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(subjects.__path__))


def description(name: str) -> str:
    """The title on the first line, then the setting."""
    return inspect.getdoc(import_module(_module_name(name))) or name


def reproduce(name: str, folder: Path, options: Options) -> Sequence[Claim]:
    """Run an experiment, and write its figure (.png), its numbers (.csv), and both with its claims (.md)."""
    with using_threads():
        outcome: Outcome = import_module(_module_name(name)).run(options)
    add_legends(outcome.figure)
    folder.mkdir(parents=True, exist_ok=True)
    png, numbers, page = (folder / f"{name}{suffix}" for suffix in SUFFIXES)
    with replacing(png) as scratch:
        outcome.figure.savefig(scratch)
    with replacing(numbers) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([outcome.headings, *outcome.rows])
    with replacing(page) as scratch:
        scratch.write_text(_page(name, outcome, options), encoding="utf-8")
    return outcome.claims


def _module_name(name: str) -> str:
    check_choice("The experiment", name, names())
    return f"{subjects.__name__}.{name.replace('-', '_')}"


def _page(name: str, outcome: Outcome, options: Options) -> str:
    title, _, setting = description(name).partition("\n")
    verdicts = [(claim.statement, "held" if claim.held else "**FAILED**", claim.evidence) for claim in outcome.claims]
    parts = [
        f"# {title.rstrip('.')}",
        setting.strip(),
        f"Run at the {'full' if options.full else 'default'} sizes.",
        f"![{title}]({name}.png)",
        _table(("Claim", "Verdict", "Measured"), verdicts),
        _table(outcome.headings, outcome.rows),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def text(cell: object) -> str:
        return f"{cell:.5g}" if isinstance(cell, float) else str(cell).replace("|", r"\|")

    return "\n".join(f"| {' | '.join(map(text, row))} |" for row in [headings, ["---"] * len(headings), *rows])
