"""What rankfold raises and warns of, and the checks of settings that every call shares."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class InputError(ValueError):
    """Data or a setting that cannot be used. The message says what, where, and the way out."""


class ConvergenceWarning(UserWarning):
    """A solver ended without an answer that it can vouch for."""


def check_count(name: str, value: object, least: int = 1) -> None:
    """Accept None, which leaves the choice to the solver, or a whole number."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
        raise InputError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def check_ranks(rank: int | None, max_rank: int | None) -> None:
    check_count("rank", rank)
    check_count("max_rank", max_rank)
    if rank and max_rank and rank > max_rank:
        raise InputError(f"rank={rank} is above max_rank={max_rank}. Give only one of them.")


def check_amount(name: str, value: object, *, zero_allowed: bool = False) -> None:
    """Accept None, which leaves the choice to the solver, or a finite positive number."""
    if value is None or (zero_allowed and value == 0):
        return
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a number {'from 0 up' if zero_allowed else 'above 0'}; got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_rank_fits(rank: int | None, shape: tuple[int, int]) -> None:
    if rank is not None and rank > min(shape):
        raise InputError(f"rank can be at most {min(shape)} for shape {shape}; got {rank}.")


def check_within(name: str, low: int, high: int, length: int) -> None:
    """For positions whose least and greatest are `low` and `high`."""
    if low < 0 or high >= length:
        raise InputError(f"{name} must lie between 0 and {length - 1}; got {low if low < 0 else high}.")


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.9 for 90%; got {level!r}.")
