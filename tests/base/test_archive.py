import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from rankfold.base.archive import read_archive, write_archive
from rankfold.errors import InputError

VERSION_1 = Path(__file__).parents[1] / "saved" / "1" / "recommender.npz"


def members(path):
    with read_archive(path, "recommender") as arrays:
        return {name: array.tobytes() for name, array in arrays.items()}


def test_a_flipped_bit_in_the_list_of_members_is_refused_or_changes_nothing(tmp_path):
    whole, sound, n_refused = VERSION_1.read_bytes(), members(VERSION_1), 0
    for at in range(whole.index(b"PK\x01\x02"), len(whole)):
        (path := tmp_path / "m.npz").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert members(path) == sound
        except InputError:
            n_refused += 1
    assert n_refused > sum(map(len, sound))  # every letter of a name matters


def test_a_damaged_name_does_not_hide_a_member_that_is_not_asked_for(tmp_path):
    write_archive(path := tmp_path / "m.npz", "test", {"a": [1], "b": [2]})
    path.write_bytes(b"b.npy".join(path.read_bytes().rsplit(b"a.npy", 1)))
    with pytest.raises(InputError, match="list of members"), read_archive(path, "test", unwanted=("b",)):
        pass


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_an_archive_that_was_saved_to_a_pipe_opens(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (saver := threading.Thread(target=write_archive, args=(pipe, "recommender", {"a": np.arange(3)}))).start()
    with pipe.open("rb") as source, (tmp_path / "m.npz").open("wb") as copy:
        shutil.copyfileobj(source, copy)
    saver.join()
    assert members(tmp_path / "m.npz") == {"a": np.arange(3).tobytes()}
