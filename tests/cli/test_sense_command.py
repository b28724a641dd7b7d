import numpy as np
import pytest

import rankfold as rf

M = np.outer([1.0, 2, 3, 4], [1, -1, 2])
A = np.random.default_rng(0).integers(-9, 10, (30, 4, 3)) / 4
y = np.tensordot(A, M)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("A.npy", A)
    np.save("y.npy", y)
    np.savetxt("A.csv", A.reshape(30, -1), "%g", ",")
    lines = [f"{at + 1};{value:g}".replace(".", ",") if at != 4 else "5;" for at, value in enumerate(y)]
    (tmp_path / "y.csv").write_text("\r\n".join(["id;value", *lines]))


@pytest.mark.parametrize(
    ("name", "read"),
    [("M.npy", np.load), ("M.csv", lambda p: np.loadtxt(p, delimiter=",")), ("M.npz", lambda p: rf.load(p).to_dense())],
)
def test_writes_the_format_named(name, read, cli):
    run = cli("sense", "A.npy", "y.npy", "-o", name)
    assert (run.status, "of rank 1" in run.err) == (0, True)
    np.testing.assert_allclose(read(name), M, atol=1e-8)


def test_reads_tables_and_leaves_out_a_blank_value(cli):
    run = cli("sense", "A.csv", "y.csv", "--shape", "4x3", "-o", "-")
    assert "29 measurements, and left out 1" in run.err
    np.testing.assert_allclose(np.loadtxt(run.out.splitlines(), delimiter=","), M, atol=1e-8)


def test_a_complex_matrix_needs_a_format_that_holds_it(cli):
    np.save("y.npy", 1j * y)
    assert "complex" in cli("sense", "A.npy", "y.npy", "-o", "M.csv").err
    assert cli("sense", "A.npy", "y.npy", "-o", "M.npy").status == 0
    np.testing.assert_allclose(np.load("M.npy"), 1j * M, atol=1e-8)


@pytest.mark.filterwarnings("always::rankfold.errors.ConvergenceWarning")
def test_too_few_measurements_fail_the_command(cli):
    np.save("A.npy", A[:5])
    np.save("y.npy", y[:5])
    run = cli("sense", "A.npy", "y.npy", "-o", "M.npy")
    assert (run.status, "too little data" in run.err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("A.csv y.npy -o M.npy", "--shape"),
        ("A.csv y.npy -o M.npy --shape 4by3", "such as 30x40"),
        ("A.csv y.npy -o M.npy --shape 4x4", "has 16 cells"),
        ("y.npy A.npy -o M.npy", "one column is needed"),
        ("A.npy y.npy -o y.npy", "also an input"),
        ("cut.npy y.npy -o M.npy", "cannot be read"),
        ("absent.npy y.npy -o M.npy", "absent.npy"),
    ],
)
def test_bad_input_gets_a_message_and_no_output(arguments, message, cli, tmp_path):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "A.npy").read_bytes()[:500])
    run = cli("sense", *arguments.split())
    assert (run.status, message in run.err, (tmp_path / "M.npy").exists()) == (1, True, False)
    np.testing.assert_array_equal(np.load("y.npy"), y)
