"""Every kernel compiles for an H100 (sm_90), into the kind of code that was meant."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rankfold.kernels.gpu


@pytest.fixture(scope="module")
def binaries():
    script, environment = Path(__file__).with_name("for_hopper.py"), os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


def test_every_kernel_compiles(binaries):
    source = "".join(path.read_text() for path in Path(rankfold.kernels.gpu.__file__).parent.glob("*.py"))
    assert {binary["name"] for binary in binaries} == set(re.findall(r"@kernel\ndef (\w+)", source))


@pytest.mark.parametrize("fault", ["stack", "atomics", "tf32"])
def test_none_spills_races_or_rounds(binaries, fault):
    assert not [binary for binary in binaries if binary[fault]]


def test_none_needs_more_shared_memory_than_every_gpu_has(binaries):
    assert max(binary["shared"] for binary in binaries) <= 48 * 1024


@pytest.mark.parametrize("name", ["_gradient", "_curvature"])
@pytest.mark.parametrize("width", [32, 64])
def test_a_thread_has_eight_gathers_of_16_bytes_in_flight(binaries, name, width):
    variants = [binary for binary in binaries if (binary["name"], binary["width"]) == (name, width)]
    assert min(binary["wide_loads_in_flight"] for binary in variants) >= 8


def test_a_video_is_read_16_bytes_at_a_time_along_both_axes(binaries):
    by_frames, by_pixels = (binary for binary in binaries if (binary["name"], binary["width"]) == ("_narrow", 3))
    assert min(by_frames["wide_loads"], by_pixels["wide_loads"]) >= 16
