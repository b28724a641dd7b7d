import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from rankfold.cli.app import main

settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def repeatable_examples():
    """Hypothesis draws literals from the modules imported so far, so that even derandomized examples change with the
    order of the tests and with any edit of the source. It has no setting for that; the patch raises if that is gone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", Constants)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which are not ours to ship."""
    if "RANKFOLD_DATA" not in os.environ:
        pytest.skip("no public data: set RANKFOLD_DATA to its folder")
    return Path(os.environ["RANKFOLD_DATA"]).resolve()


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Run the command in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Run(ended.value.code, *capfd.readouterr())

    return run
