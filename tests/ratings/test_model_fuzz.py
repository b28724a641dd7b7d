"""A damaged recommender file is either refused with our error, or answers every query with finite numbers."""

import io
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from support.scale import members as members_of

import rankfold as rf
from rankfold import planted
from rankfold.base.archive import read_archive, write_archive
from rankfold.ratings.neighbours import fit_neighbours


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    ratings = planted.ratings(40, 20, 900, np.random.default_rng(0), rank=1)
    model = rf.Recommender().fit([(f"u{u}", i, v) for u, i, v in zip(*ratings.coords, ratings.data, strict=True)])
    fitted, meeting = model.model_, model.model_.interactions
    neighbours = fit_neighbours(fitted.ratings, np.random.default_rng(0))  # so dense a log gets none by itself
    meeting = replace(meeting, tuning=meeting.tuning._replace(blend=1.0), neighbours=neighbours)
    replace(fitted, interactions=meeting).save(path := tmp_path_factory.mktemp("fuzz") / "model.npz")
    return path


@pytest.fixture(scope="module")
def members(saved):
    """In one file, as version 1 had them."""
    return {
        name: array
        for name, array in members_of(saved).items()
        if name not in ("kind", "format_version", "history_key")
    }


def survives(path):
    try:
        model = rf.Recommender.load(path)
    except rf.InputError:
        return False
    user, item = model.users_[0], model.items_[-1]
    with pytest.warns(UserWarning, match="unseen"):
        answers = [*model.interval([(user, item), ("new", item), (user, "new")])]
    answers += [
        model.recommend().score,
        model.recommend_new({item: np.clip(3, *model.model_.bounds)}).score,
        model.similar_items(item).similarity,
    ]
    assert all(np.isfinite(answer).all() for answer in answers)
    return True


def damaged(array, rng):
    yield from (array.ravel()[:-1], array.ravel()[:0], array.ravel()[::-1].reshape(array.shape), array[None], array.T)
    yield from (np.zeros_like(array), np.array("text"), np.array(1.5), np.array([True]), np.zeros(2, "i4,f8"))
    if array.dtype.kind not in "fiu":
        return
    yield -array
    yield from (array.astype(dtype) for dtype in ("i1", "u8", "i8", "f2", "f4", "g", "c16", ">f8", "U3", "m8[s]"))
    extremes = (np.nan, np.inf, -np.inf, 1e300, 1e20, 5e-324) if array.dtype.kind == "f" else (-1, 0, 2**31 - 1, 2**62)
    for extreme in extremes:
        for at in (0, rng.integers(array.size), -1):
            changed = array.copy()
            changed.flat[at] = np.array(extreme).astype(array.dtype)
            yield changed


def test_damaged_members(members, tmp_path):
    rng, outcomes = np.random.default_rng(0), []
    for name, array in members.items():
        with np.errstate(all="ignore"):
            versions = [{name: version} for version in damaged(array, rng)]
        for version in [{}, *versions]:
            write_archive(tmp_path / "m.npz", "recommender", {k: v for k, v in members.items() if k != name} | version)
            outcomes.append(survives(tmp_path / "m.npz"))
    assert 0 < np.mean(outcomes) < 0.5


def test_damaged_bytes(saved, tmp_path):
    rng, whole = np.random.default_rng(0), saved.read_bytes()
    shutil.copy(saved.with_name("model.history.npz"), tmp_path / "m.history.npz")
    for trial in range(400):
        data = bytearray(whole)
        # Half of the changes go to the archive's directory, which no checksum covers.
        at = rng.integers(len(data) - 1200 if trial % 2 else 0, len(data))
        data[at : at + rng.choice([1, 4, len(data)], p=[0.6, 0.3, 0.1])] = rng.bytes(rng.choice([1, 1, 4]))
        (tmp_path / "m.npz").write_bytes(data)
        survives(tmp_path / "m.npz")


def test_no_damaged_byte_of_a_member_goes_unnoticed(tmp_path):
    write_archive(path := tmp_path / "m.npz", "test", {"a": np.arange(5000.0)})
    whole = path.read_bytes()
    start = whole.rindex(b"\x93NUMPY")
    for at in [*range(start, start + 136), start + 128 + 39_999]:
        for byte in set(b"\0(',9") - {whole[at]}:
            path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
            with pytest.raises(rf.InputError, match="damaged"), read_archive(path, "test"):
                pass


def test_archives_agree_with_numpys_own_reader_and_writer(tmp_path):
    table = np.arange(12.0).reshape(3, 4)
    arrays = {"rows": table, "columns": table.T, "strided": table[:, ::2], "none": table[:0], "text": np.array("é")}
    arrays |= {"records": np.ones(2, "i4,f8"), "flags": table > 3, "swapped": table.astype(">f4")}
    write_archive(tmp_path / "ours.npz", "test", arrays)
    np.savez(tmp_path / "theirs.npz", kind="test", format_version=1, **arrays)
    with np.load(tmp_path / "ours.npz") as written, read_archive(tmp_path / "theirs.npz", "test") as read:
        for found in (written, read):
            assert found["columns"].flags.f_contiguous
            for name, array in arrays.items():
                np.testing.assert_array_equal(found[name], array, strict=True)


def test_a_pickle_is_neither_written_nor_read(tmp_path):
    with pytest.raises(TypeError):
        write_archive(tmp_path / "m.npz", "fit", {"left": np.array([None])})
    np.savez(tmp_path / "m.npz", left=np.array([None]))
    with pytest.raises(rf.InputError, match="holds a pickle"):
        rf.load(tmp_path / "m.npz")


def text(data):
    return np.frombuffer(data, np.uint8)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("ratings_indices", lambda indices: indices + 1000),
        ("ratings_indices", lambda indices: indices[::-1]),
        ("ratings_indptr", lambda offsets: np.r_[offsets[:-1], 0]),
        ("item_ids", lambda ids: ids[:-1]),
        ("item_ids", lambda ids: ids // 2),
        ("user_ids", lambda ids: text(b"[" * 100_000)),
        ("user_ids", lambda ids: text(ids.tobytes().replace(b"u1", b"\\ud800"))),
        ("bounds", lambda bounds: bounds[::-1]),
        ("left", lambda left: left * np.nan),
    ],
)
def test_damage_that_would_mislead_is_refused(members, tmp_path, name, damage):
    write_archive(tmp_path / "m.npz", "recommender", members | {name: damage(members[name])})
    with pytest.raises(rf.InputError, match="damaged"):
        rf.Recommender.load(tmp_path / "m.npz")


def test_a_small_file_cannot_claim_much_memory(members, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**3)})
    with zipfile.ZipFile(tmp_path / "claims.npz", "w") as archive:
        archive.writestr("left.npy", header.getvalue())
    np.savez_compressed(tmp_path / "packed.npz", left=np.zeros(10**6))
    bare = {name: array for name, array in members.items() if not name.startswith(("row", "col"))}
    write_archive(
        tmp_path / "wide.npz", "recommender", bare | {"left": np.ones((40, 999)), "right": np.ones((20, 999))}
    )
    for name, cause in [("claims", "claims more"), ("packed", "unpacks"), ("wide", "wider")]:
        with pytest.raises(rf.InputError, match=cause):
            rf.Recommender.load(tmp_path / f"{name}.npz")
