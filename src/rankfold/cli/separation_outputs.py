"""Where `rankfold separate` writes."""

from pathlib import Path

from rankfold.cli.console import check_output
from rankfold.errors import InputError


def suffixes(path: Path) -> str:
    """`.csv.gz` for `lab.v2.csv.gz`."""
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :])


def plan_outputs(source: Path, *outputs: tuple[Path | None, str]) -> list[Path]:
    """Each output is the user's path, if given, and the ending of its default name. The others follow the first."""
    first, base = outputs[0][0], source.resolve() if source.is_dir() else source
    if first and first.is_dir():
        base, first = first / base.name, None
    elif first and str(first) != "-":
        base = first
    stem = base.name.removesuffix(suffixes(base))
    given = [first, *(path for path, _ in outputs[1:])]
    paths = [path or base.with_name(f"{stem}.{ending}") for path, (_, ending) in zip(given, outputs, strict=True)]
    for path in paths:
        check_output(path, source)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Two outputs have the same name, and one would be lost. Give each its own.")
    return paths
