"""Where `rankfold separate` writes."""

from pathlib import Path

from rankfold.cli.console import check_outputs
from rankfold.io.streams import is_standard, suffixes


def plan_outputs(source: Path, *outputs: tuple[Path | None, str]) -> list[Path]:
    """Each output is the user's path, if given, and the ending of its default name. The others follow the first."""
    first, base = outputs[0][0], source.resolve() if source.is_dir() else source
    if first and first.is_dir():
        base, first = first / base.name, None
    elif first and not is_standard(first):
        base = first
    stem = base.name.removesuffix(suffixes(base))
    given = [first, *(path for path, _ in outputs[1:])]
    paths = [path or base.with_name(f"{stem}.{ending}") for path, (_, ending) in zip(given, outputs, strict=True)]
    check_outputs(paths, source)
    return paths
