import ast
import subprocess
import sys
from pathlib import Path

import rankfold as rf


def test_type_checkers_see_the_public_names():
    tree = ast.parse(Path(rf.__file__).read_text("utf-8"))
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    assert {name.name for line in block.body for name in line.names} == set(rf.__all__)
    assert all(getattr(rf, name).__doc__ for name in rf.__all__)


def test_help_imports_nothing_heavy():
    run = subprocess.run([sys.executable, "-Ximporttime", "-m", "rankfold", "--help"], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "recommend" in run.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "polars", "sklearn", "rich", "scipy"}
