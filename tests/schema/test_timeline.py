"""Times and series, found from a table's labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.files import timeline_of

from rankfold.errors import InputError
from rankfold.io.tables import read_table

HOURS = np.r_[0:30, 35:80] * 7
WHEN = pd.Timestamp("2024-02-20") + pd.to_timedelta(HOURS, "h")
SPELLINGS = [
    *("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y/%m/%d %H:%M"),
    *("%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %b %Y %H:%M", "%B %d, %Y %H:%M"),
    *("%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S +0000 %Y"),
    *("%A, %B %dth, %Y %H:%M", "%d/%b/%Y:%H:%M:%S +0100", "%a %d.%m.%Y %H:%M"),
    *("%d%b%Y:%H:%M:%S", "%Y%m%dT%H%M%SZ", "%Y年%m月%d日 %H:%M"),
]
LABELS = {
    **{spelling: {"when": WHEN.strftime(spelling)} for spelling in SPELLINGS},
    "summer time": {"when": (WHEN.tz_localize("UTC").tz_convert("America/New_York")).map(pd.Timestamp.isoformat)},
    "date and clock": {"Date": WHEN.strftime("%d/%m/%Y"), "Time": WHEN.strftime("%H.%M.%S")},
    "calendar": {"year": WHEN.year, "month": WHEN.month, "day": WHEN.day, "hour": WHEN.hour},
    "no year": {"day": 1 + HOURS // 24, "hour": HOURS % 24},
    "epoch": {"logged": 1_700_000_000 + 3600 * HOURS},
}


def timeline(path, labels, **settings):
    frame = pd.DataFrame(labels)
    frame = frame.assign(x=np.random.default_rng(0).normal(size=len(frame)))
    {".csv": frame.to_csv, ".parquet": frame.to_parquet}[path.suffix](path, index=False)
    table = read_table(path)
    assert table.names == ["x"]
    return timeline_of(table, **settings)


@pytest.mark.parametrize("form", LABELS)
def test_each_spelling_gives_the_same_spacing(form, tmp_path):
    found = timeline(tmp_path / "t.csv", LABELS[form])
    assert_allclose(found.times - found.times[0], 3600 * HOURS)
    assert (found.time_names, found.groups) == (list(LABELS[form]), None)


def test_typed_times(tmp_path):
    found = timeline(tmp_path / "t.parquet", {"when": WHEN.tz_localize("UTC").tz_convert("America/New_York")})
    assert_allclose(found.times - found.times[0], 3600 * HOURS)


def test_a_clock_runs_on_past_midnight(tmp_path):
    found = timeline(tmp_path / "t.csv", {"clock": [f"{hour % 24}:30" for hour in range(15, 60)]})
    assert_allclose(np.diff(found.times), 3600)


def test_day_or_month_first_is_asked_where_it_changes_the_order(tmp_path):
    labels = {"date": ["03/01/2024", "01/02/2024", "02/07/2024", "05/03/2024", "01/09/2024"]}
    with pytest.raises(InputError, match=r"line 2, column 'date'.*--day-first or --month-first"):
        timeline(tmp_path / "t.csv", labels)
    assert timeline(tmp_path / "t.csv", labels, day_first=True).times.argsort().tolist() == [0, 1, 3, 2, 4]
    assert timeline(tmp_path / "t.csv", labels, day_first=False).times.argsort().tolist() == [1, 4, 2, 0, 3]


def test_a_date_that_many_rows_share_is_no_time(tmp_path):
    assert timeline(tmp_path / "t.csv", {"date": ["2024-01-01", "2024-01-05"] * 20}).times is None


def walks(path, labels, n_series):
    """The timeline of random walks, one after another, each at a level of its own."""
    rng, frame = np.random.default_rng(0), pd.DataFrame(labels)
    values = rng.normal(size=(n_series, len(frame) // n_series, 3)).cumsum(1) + rng.normal(0, 50, (n_series, 1, 3))
    frame.assign(**dict(zip("xyz", values.reshape(-1, 3).T, strict=True))).to_csv(path, index=False)
    return timeline_of(read_table(path))


DAYS, SITES = np.tile(pd.date_range("2024-01-01", periods=50), 6), np.repeat(list("abcdef"), 50)
BIRTHS = pd.date_range("1970-01-01", periods=6, freq="YS").repeat(50)
PANELS = {
    "two labels": (
        {"date": DAYS, "site": np.repeat(list("abc"), 100), "depth": np.repeat(list("ududud"), 50)},
        (6, ["date"], ["site", "depth"]),
    ),
    "few visits": (
        {"who": np.repeat([f"p{k}" for k in range(75)], 4), "week": [0, 2, 4, 8] * 75},
        (75, ["week"], ["who"]),
    ),
    "a date of birth": ({"who": SITES, "birth date": BIRTHS, "date": DAYS}, (6, ["date"], ["who"])),
    "no time": ({"site": SITES}, (6, [], ["site"])),
    "one series with phases": ({"phase": SITES}, (1, [], [])),
}


@pytest.mark.parametrize("panel", PANELS)
def test_series_are_kept_apart(panel, tmp_path):
    labels, (n_series, time_names, group_names) = PANELS[panel]
    found = walks(tmp_path / "t.csv", labels, n_series)
    assert (found.time_names, found.group_names) == (time_names, group_names)
