"""Times and series, found from a table's labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from rankfold.errors import InputError
from rankfold.io.tables import read_table
from rankfold.io.timeline import find_timeline

HOURS = np.r_[0:30, 35:80] * 7
WHEN = pd.Timestamp("2024-02-20") + pd.to_timedelta(HOURS, "h")
SPELLINGS = [
    *("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y/%m/%d %H:%M"),
    *("%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %b %Y %H:%M", "%B %d, %Y %H:%M"),
]
LABELS = {
    **{spelling: {"when": WHEN.strftime(spelling)} for spelling in SPELLINGS},
    "summer time": {"when": (WHEN.tz_localize("UTC").tz_convert("America/New_York")).map(pd.Timestamp.isoformat)},
    "date and clock": {"Date": WHEN.strftime("%d/%m/%Y"), "Time": WHEN.strftime("%H.%M.%S")},
    "calendar": {"year": WHEN.year, "month": WHEN.month, "day": WHEN.day, "hour": WHEN.hour},
    "epoch": {"logged": 1_700_000_000 + 3600 * HOURS},
}


def timeline(path, labels, **settings):
    frame = pd.DataFrame(labels)
    frame = frame.assign(x=np.random.default_rng(0).normal(size=len(frame)))
    {".csv": frame.to_csv, ".parquet": frame.to_parquet}[path.suffix](path, index=False)
    table = read_table(path)
    assert table.names == ["x"]
    return find_timeline(table, **settings)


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
