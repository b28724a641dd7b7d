import ast
import subprocess
import sys
from collections import Counter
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


def test_a_class_name_has_one_meaning():
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(rf.__file__).parent.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
