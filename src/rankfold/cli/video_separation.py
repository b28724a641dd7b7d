"""`rankfold separate` on a video."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from rankfold.base.atomic import replacing
from rankfold.cli.console import progress, say, wrote
from rankfold.errors import InputError
from rankfold.io.video import Clip, check_video_name, encoding
from rankfold.report.contact_sheet import ContactSheet
from rankfold.robust.background import segments


def separate_video(
    source: Path, outputs: Sequence[Path], *, grey: bool, rank: int | None, threshold: float, seed: int
) -> None:
    """`outputs` are the background, the foreground and the contact sheet. All appear, or none does."""
    for path in outputs[:2]:
        check_video_name(path)
    if outputs[2].suffix.lower() != ".png":
        raise InputError(f"Cannot write the contact sheet to {outputs[2]}. End its name in .png.")
    clip = Clip(source, grey=grey)
    check_video_name(outputs[0], clip.is_deep)
    sheet, ranks, shares = ContactSheet(clip.rate, clip.pixel_aspect), set(), []
    with ExitStack() as files:
        *videos, picture = (files.enter_context(replacing(path)) for path in outputs)
        with ExitStack() as work:
            advance = work.enter_context(progress("Separating", clip.expected_frames or None))
            background = work.enter_context(encoding(videos[0], clip, clip.is_deep))
            foreground = work.enter_context(encoding(videos[1], clip))
            # One decoder runs a segment ahead to learn, and the other follows to draw.
            ahead, behind = (work.enter_context(closing(clip.frames())) for _ in range(2))
            for segment in segments(ahead, rank=rank, seed=seed):
                ranks.add(len(segment.images))
                for layers in segment.layers(behind, threshold):
                    background(layers.background)
                    foreground(layers.foreground)
                    sheet.offer(map(segment.shown, layers[:3]))
                    shares.append(layers.share)
                    advance()
        sheet.save(picture)
    height, width, channels = clip.shape
    kind = "16-bit " * clip.is_deep + ("grey" if channels == 1 else "colour")
    say(
        f"Read {len(shares):,} {kind} frames of {width} × {height}, at {float(clip.rate):.4g} a second.",
        f"Background of rank {' or '.join(map(str, sorted(ranks)))}; "
        f"{np.mean(shares):.1%} of the pixels are foreground.",
        wrote(*outputs),
    )
    clip.warn_if_cut_short(len(shares))
