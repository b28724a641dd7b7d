"""`rankfold separate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rankfold.cli import file_flags as flags
from rankfold.cli.console import Device, reading
from rankfold.io.options import ReadOptions

_VIDEO_SUFFIXES = (
    ".3gp .asf .avi .flv .gif .h264 .m2ts .m4v .mjpeg .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv .y4m"
)


@flags.with_read_options()
def command(
    options: ReadOptions,
    source: Annotated[Path, Argument(help="A video, or a table as `fill` reads it; - for a table on standard input.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT", help="Default: NAME.cleaned.EXT or NAME.background.mp4. Or a folder."),
    ] = None,
    outliers: Annotated[
        Path | None, Option(metavar="FILE", help="Default: NAME.suspects.csv or NAME.foreground.mp4, beside OUT.")
    ] = None,
    threshold: Annotated[
        float, Option(metavar="TIMES", help="Multiplies the learned limits: 2 flags less, and 0.5 flags more.")
    ] = 1.0,
    rank: Annotated[int | None, Option(min=1, metavar="N", help="Default: chosen from the data.")] = None,
    video: Annotated[bool | None, Option("--video/--table", help="Default: told by the suffix.")] = None,
    contact_sheet: Annotated[Path | None, Option(metavar="PNG", help="Video. Default: NAME.sheet.png.")] = None,
    grey: Annotated[bool, Option("--grey", help="Video. Drop its colour.")] = False,
    use: flags.Use = None,
    ignore: flags.Ignore = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Chooses the samples and the random start.")] = 0,
    device: Device = "cpu",
) -> None:
    """Find a table's gross errors, or split a video into background and foreground."""
    from rankfold.cli.separation_outputs import plan_outputs
    from rankfold.data.devices import using_device
    from rankfold.errors import InputError, check_amount

    check_amount("--threshold", threshold)
    if source.suffix.lower() in _VIDEO_SUFFIXES.split() if video is None else video:
        from rankfold.cli.video_separation import separate_video

        if use or ignore or options != ReadOptions():
            raise InputError(
                f"{source} is taken for a video, and a flag for tables was given. Drop it, or add --table."
            )
        paths = plan_outputs(
            source, (output, "background.mp4"), (outliers, "foreground.mp4"), (contact_sheet, "sheet.png")
        )
        with using_device(device):
            separate_video(source, paths, grey=grey, rank=rank, threshold=threshold, seed=seed)
        return

    from rankfold.cli.table_separation import separate_table, table_outputs
    from rankfold.io.tables import read_table

    if grey or contact_sheet:
        raise InputError(f"{source} is taken for a table, and a flag for video was given. Drop it, or add --video.")
    cleaned, suspects = table_outputs(source, output, outliers)
    with reading():
        table = read_table(source, options, use=use or (), ignore=ignore or ())
    with using_device(device):
        separate_table(table, cleaned, suspects, rank=rank, threshold=threshold, seed=seed)
