import html
import json
import os
import re
import shutil
import subprocess
import warnings

import numpy as np
import pytest
import scipy.sparse
from support.scale import log_of

import rankfold as rf
from rankfold import planted
from rankfold.ratings.training import train, try_out
from rankfold.report.charts import HEIGHT, WIDTH, Axis, Curve, chart, grid
from rankfold.report.page import stray_blocks
from rankfold.report.ratings import ratings_page
from rankfold.report.table import table_page
from rankfold.tables.model import fit_table

MARKUP = '"><img src=x onerror=alert(1)></svg>{{7*7}}&amp;'
SECTIONS = ["verdict", "gaps", "errors", "coverage", "samples", "spectrum", "convergence", "shortfalls"]


def words(page, section):
    inside = re.search(rf'<section id="{section}".*?>(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", inside)).split())


def page_of_table(values, names=None, **order):
    names = names or [f"c{j}" for j in range(values.shape[1])]
    return table_page(fit_table(values, time_series=bool(order), **order), values, title=MARKUP, names=names, **order)


def page_of_ratings(users, items, values):
    log = log_of(list(zip(users, items, strict=True)), values)
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        tried, trial = try_out(log)
        return ratings_page(train(log, trial=tried), trial, title=MARKUP, notes=[])


def with_gaps(values, share=0.1):
    return np.where(np.random.default_rng(1).random(values.shape) < share, np.nan, values)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return with_gaps(rng.standard_normal((400, 2)) @ rng.standard_normal((2, 8)) + 0.1 * rng.standard_normal((400, 8)))


@pytest.fixture(scope="module")
def ratings():
    return planted.ratings(200, 60, 7000, np.random.default_rng(0), rank=2)


def test_the_table_page_gives_the_validation_in_each_columns_units(table):
    values = table * np.geomspace(0.01, 10, 8)
    checked, page = fit_table(values).validation, page_of_table(values)
    assert "beat the simple rules" in words(page, "verdict")
    for j in (0, 7):
        row = re.search(rf"c{j} ([\d.]+)% (\d+) (\S+) (\S+) (\S+)", words(page, "errors"))
        errors = [
            rule.by_column[j] * np.nanstd(values[:, j])
            for rule in (checked.model, checked.column_mean, checked.interpolation)
        ]
        expected = [100 * np.isnan(values[:, j]).mean(), checked.held_out[j], *errors]
        np.testing.assert_allclose(np.array(row.groups(), float), expected, rtol=0.01)
    assert f"90% {checked.coverage[0.9]:.1%}" in words(page, "coverage")
    assert "Nothing is short of data" in words(page, "shortfalls")


def test_the_pages_say_when_low_rank_does_not_help(ratings):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((600, 6))
    assert "does not help" in words(page_of_table(with_gaps(noise)), "verdict")
    wandering = noise.cumsum(0) + 3 * noise.cumsum(0)[:, :1]
    assert "adds nothing to interpolation" in words(page_of_table(with_gaps(wandering)), "verdict")
    assert "does not help" in words(page_of_ratings(*ratings.coords, rng.random(ratings.nnz)), "verdict")
    assert "beats the simple rules" in words(page_of_ratings(*ratings.coords, ratings.data), "verdict")


def test_the_table_page_names_what_has_too_little_data(table):
    values = np.c_[table, np.full((400, 2), np.nan)]
    values[:300, 6:8] = values[300:, :6] = values[4] = np.nan
    values[:3, 9] = 1, 2, 4
    found = words(page_of_table(values), "shortfalls")
    assert re.search(r"1 · Columns with no value[^·]* c8 ", found)
    assert re.search(r"1 · Columns with too few values[^·]* c9 ", found)
    assert re.search(r"Rows with no value to go by[^·]*means. 5 ", found)
    assert f"{np.sum(~np.isnan(values[300:]).all(1))} rows × 2 columns (c6, c7)" in found


def test_the_ratings_page_names_what_has_too_little_data(ratings):
    users, items = [*ratings.row, "ann", "bo", "bo"], [*ratings.col, "x", "x", "y"]
    assert "2 users × 2 items (x, y)" in words(page_of_ratings(users, items, [*ratings.data, 1, 2, 3]), "shortfalls")


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_any_units_draw_the_same_picture(table, unit):
    page = page_of_table(table * unit)
    assert words(page, "verdict") == words(page_of_table(table), "verdict")
    assert not re.search(r"\b(nan|inf)\b", page)


@pytest.mark.parametrize(
    "values", [[[1.0]], [[1.0, np.nan], [2.0, 3.0]], [[5.0, 5.0, np.nan]] * 30, [[k, k * k] for k in range(40)]]
)
def test_small_constant_and_complete_tables_get_a_page(values):
    page = page_of_table(np.array(values, float))
    assert ("could not be checked" in words(page, "verdict")) == (len(values) < 40)
    assert not re.search(r"\b(nan|inf)\b", page)


def test_few_or_constant_ratings_get_a_page(ratings):
    assert "could not be checked" in words(page_of_ratings(["a"], ["x"], [1]), "verdict")
    assert "does not help" in words(page_of_ratings(*ratings.coords, np.ones(ratings.nnz)), "verdict")


def test_a_wide_table_gets_a_page_of_bounded_size():
    rng = np.random.default_rng(0)
    page = page_of_table(with_gaps(rng.standard_normal((30, 2)) @ rng.standard_normal((2, 3000))))
    assert len(page) < 300_000
    assert "200 columns with the most gaps, of 3,000" in words(page, "errors")


def test_samples_stay_within_one_series_in_order_of_time(table):
    times, groups = np.tile(np.arange(200), 2), np.repeat(["north", "south"], 200)
    shuffled = np.random.default_rng(0).permutation(400)
    pages = [page_of_table(table[at], times=times[at], groups=groups[at]) for at in (np.arange(400), shuffled)]
    assert re.search(r"c\d, (north|south)", words(pages[0], "samples"))
    # Which columns are sampled follows their held-out errors, so only those on both pages compare.
    drawn = [dict(re.findall(r'<figcaption>(.*?)<.*?"line observed" d="(.*?)"', page, re.DOTALL)) for page in pages]
    assert (shared := drawn[0].keys() & drawn[1].keys())
    assert all(drawn[0][caption] == drawn[1][caption] for caption in shared)


def test_blocks_match_the_powers_of_the_graph():
    observed = np.random.default_rng(0).random((30, 40)) < 0.03
    linked = np.linalg.matrix_power(observed.T @ observed, 40)
    rows, cols = stray_blocks(scipy.sparse.csr_array(observed))
    np.testing.assert_array_equal((cols[:, None] == cols) & (cols >= 0), linked)
    np.testing.assert_array_equal(rows, np.where(observed.any(1), cols[observed.argmax(1)], -1))
    assert (np.diff(np.bincount(rows[np.nonzero(observed)[0]])) <= 0).all()


def test_chart_geometry():
    drawn = chart("x", [Curve("line", [0, 1, 2, 3], [0, 10, np.nan, 5])])
    assert re.sub(r"[\d. ]", "", drawn.paths[0][1]) == "MhLMh"
    x, y = np.array(re.findall(r"([\d.]+) ([\d.]+)", drawn.paths[0][1]), float).T
    across, up = ({text: at for at, text in ticks} for ticks in (drawn.x_ticks, drawn.y_ticks))
    np.testing.assert_allclose(
        [*x, *y], [across["0"], across["1"], across["3"], up["0"], up["10"], HEIGHT / 2], atol=0.1
    )
    assert 0 < x[0] < x[2] < WIDTH
    assert y[1] < y[0]
    assert [text for _, text in Axis.around(np.array([0, 2e-3, 0.5]), log=True).labelled()] == [
        "0.001",
        "0.01",
        "0.1",
        "1",
    ]
    assert grid(np.array([[0, 1, 1], [1e-9, 0, 0]])).paths[::4] == [(0.2, "M0 1H1v1H0z"), (1, "M1 0H3v1H1z")]


def test_the_commands_write_their_pages(cli, table, ratings, tmp_path):
    np.savetxt(tmp_path / "table.csv", table, delimiter=",")
    np.savetxt(tmp_path / "ratings.csv", np.c_[*ratings.coords, ratings.data], "%g", ",")
    for command, name, out in [("fill", "table.csv", "out.csv"), ("fit", "ratings.csv", "model.npz")]:
        run = cli(command, tmp_path / name, "-o", tmp_path / out, "--report", tmp_path / "page.html")
        assert run.status == 0, run.err
        page = (tmp_path / "page.html").read_text("utf-8")
        assert f"<h1>{name}</h1>" in page
        assert "the simple rules" in words(page, "verdict")


# Each page is laid out in a frame of this one, since the pages themselves forbid scripts.
_MEASURE = """<meta charset="utf-8"><body>FRAMES<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
[...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  return {
    title: page.querySelector("h1").innerText,
    errors: page.querySelector("#errors").innerText,
    sections: all("section").filter(section => section.offsetHeight > 40).map(section => section.id),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    foreign: all("script, img, link, iframe, [src], [href], [onerror]").length,
    blank: all("svg").filter(svg => !svg.clientWidth || !svg.querySelector("path:not(.rule)").getBBox().width).length,
    styled: getComputedStyle(page.querySelector("#verdict")).borderLeftWidth,
  };
}));
</script>"""


def test_the_pages_in_a_browser(table, ratings, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    pages = [
        page_of_table(table, [MARKUP, "a_long_name" * 30, *"cdefgh"]),
        page_of_ratings(ratings.row, [f"{MARKUP}{item}" for item in ratings.col], ratings.data),
    ]
    frames = "".join(f'<iframe width={w} srcdoc="{html.escape(page)}"></iframe>' for page in pages for w in (360, 1200))
    (tmp_path / "frames.html").write_text(_MEASURE.replace("FRAMES", frames), "utf-8")
    switches = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [f"--{name}" for name in (*switches.split(), "disable-sync", f"user-data-dir={tmp_path / 'profile'}")]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium will not start as root without it
    command = [chromium, *flags, "--dump-dom", (tmp_path / "frames.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=90, encoding="utf-8").stdout
    measured = json.loads(html.unescape(re.search("<pre>(.*)</pre>", shown)[1]))
    with_lists = [SECTIONS[0], "lists", *SECTIONS[1:]]
    for page, sections in zip(measured, [SECTIONS, SECTIONS, with_lists, with_lists], strict=True):
        assert MARKUP in page.pop("errors")
        assert page == {"title": MARKUP, "sections": sections, "overflow": 0, "foreign": 0, "blank": 0, "styled": "5px"}
