"""What an experiment is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Options:
    full: bool = False
    """Use the authors' sizes, however long they take."""
    chlorine: Path | None = None
    """The user's copy of the chlorine table."""


class Claim(NamedTuple):
    """A statement, whether the run bore it out, and the figure that decided. Build one with the functions below."""

    statement: str
    held: bool
    evidence: str


class Outcome(NamedTuple):
    figure: Figure
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    claims: Sequence[Claim]


class Skipped(Exception):
    """The experiment cannot run; the message says what it needs."""


def at_most(statement: str, value: float, limit: float) -> Claim:
    return Claim(statement, bool(value <= limit), f"{value:.3g}, at most {limit:.3g}")


def at_least(statement: str, value: float, limit: float) -> Claim:
    return Claim(statement, bool(value >= limit), f"{value:.3g}, at least {limit:.3g}")


def between(statement: str, value: float, low: float, high: float) -> Claim:
    return Claim(statement, bool(low <= value <= high), f"{value:.3g}, between {low:.3g} and {high:.3g}")
