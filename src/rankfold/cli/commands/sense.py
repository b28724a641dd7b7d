"""`rankfold sense`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from rankfold.cli import file_flags as flags
from rankfold.cli.console import Device, check_output, progress, reading, say
from rankfold.errors import InputError
from rankfold.io.options import ReadOptions


@flags.with_read_options()
def command(
    options: ReadOptions,
    matrices: Annotated[
        Path, Argument(metavar="A", help="A .npy of shape (m, rows, columns), or a table of m flattened matrices.")
    ],
    values: Annotated[Path, Argument(metavar="Y", help="The m measurements: a .npy, or a table with one column.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The matrix as .npy or a table; or .npz, for rankfold.load.")
    ],
    shape: Annotated[str | None, Option(metavar="ROWSxCOLUMNS", help="Of the matrix, if A is flattened.")] = None,
    rank: Annotated[int | None, Option(min=1, metavar="N", help="The most allowed. Default: found.")] = None,
    psd: Annotated[bool, Option("--psd", help="The matrix is positive semidefinite.")] = False,
    real: Annotated[bool, Option("--real", help="The matrix is real, although A or Y is complex.")] = False,
    method: Annotated[str, Option(metavar="NAME", help="auto, scaled_gd, scaled_gd_lambda, prec_gd or gd.")] = "auto",
    loss: Annotated[str, Option(metavar="NAME", help="squared, or absolute if Y has gross errors.")] = "squared",
    tol: Annotated[float | None, Option(metavar="SHARE", help="The relative residual that counts as exact.")] = None,
    max_iter: Annotated[int | None, Option(min=1, metavar="N", help="The most sweeps over the data.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="For random starts and probes.")] = 0,
    device: Device = "cpu",
    ignore: Annotated[list[str] | None, Option(metavar="COLUMN", help="A column of Y to leave out.")] = None,
) -> None:
    """Recover a matrix M from linear measurements, Y[i] = sum(A[i] * M). Exits with 1 if they do not settle it."""
    from rankfold.core.loop import StopReason
    from rankfold.io.measurements import read_measurements, write_matrix
    from rankfold.sensing.call import sense

    check_output((output, "fit") if output.suffix.lower() == ".npz" else output, matrices, values)
    lengths = _parse_shape(shape) if shape else None
    with reading():
        A, y, n_lacking = read_measurements(matrices, values, lengths, options, ignore or ())
    if "c" in (A.dtype.kind, y.dtype.kind) and not real and output.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"Cannot write {output}: the matrix is complex. Write a .npy or .npz file, or add --real.")
    say(f"Read {len(y):,} measurements" + (f", and left out {n_lacking:,} with no value." if n_lacking else "."))
    with progress("Sweeps") as advance:
        fit = sense(
            A, y, lengths, rank=rank, psd=psd, real=real, method=method, loss=loss, tol=tol, max_iter=max_iter,
            random_state=seed, callback=advance, device=device,
        )  # fmt: skip
    if fit.stop_reason is StopReason.DIVERGED:
        raise Exit(1)
    if output.suffix.lower() == ".npz":
        fit.save(output)
    else:
        write_matrix(fit.to_dense(), output)
    say(
        f"Wrote {output}: {fit.shape[0]:,} × {fit.shape[1]:,}, of rank {fit.rank}, with a relative residual of "
        f"{fit.history['residual'][-1]:.1e}. {fit.stop_reason.advice if fit.converged else 'It is not to be trusted.'}"
    )
    if not fit.converged:
        raise Exit(1)


def _parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\(? *([0-9]{1,9}) *[xX×, ] *([0-9]{1,9}) *\)?", text)):
        raise InputError(f"--shape must be the matrix's rows and columns, such as 30x40; got {text!r}.")
    return int(match[1]), int(match[2])
