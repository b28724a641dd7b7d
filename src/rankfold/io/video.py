"""Video files as frames of shape (height, width, channels), read and written one at a time through PyAV."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError

try:
    import av
except ImportError:
    raise InputError("Video needs PyAV, which is not installed. Run: pip install 'rankfold[video]'") from None

MAX_PIXELS = 8192 * 4320
_H264 = {"preset": "veryfast", "crf": "18"}
_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".avi": "avi"}
_LAYOUTS = {(1, 1): "gray", (3, 1): "rgb24", (1, 2): "gray16le", (3, 2): "rgb48le"}  # by channels and bytes
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's codes for what its conversion from RGB produces


class Clip:
    """The first video stream of a file, turned upright. Each call of `frames` reads it from the start.

    Frames have 16 bits if the file's grey has more than 8, or its colour more than the 10 of a phone's; otherwise 8.
    """

    def __init__(self, path: PathLike, *, grey: bool = False) -> None:
        self.path = Path(path)
        if self.path.is_dir() or not self.path.stat().st_size:
            raise InputError(f"{path} is a folder, a pipe or an empty file. Name a video file.")
        with self._opened() as (container, stream):
            if (pixels := stream.codec_context.width * stream.codec_context.height) > MAX_PIXELS:
                raise InputError(f"{path} has {pixels:,} pixels a frame, over the limit of {MAX_PIXELS:,}. Shrink it.")
            if (first := next(container.decode(stream), None)) is None:
                raise InputError(f"{path} holds no frame that can be decoded. Copy or export it again.")
            self.rate = _fraction(stream.average_rate or stream.guessed_rate or 25)
            seconds = stream.duration * _fraction(stream.time_base) if stream.duration else 0
            if not seconds and len(container.streams) == 1:  # sound may outlast the picture
                seconds = (container.duration or 0) / av.time_base
            self.expected_frames: int = round(seconds * self.rate) or stream.frames
            """What the header says; 0 if it does not."""
            self._turns, self._size = round(first.rotation / 90) % 4, (first.width, first.height)
            aspect = _fraction(stream.sample_aspect_ratio or 1)
            self.pixel_aspect: Fraction = 1 / aspect if self._turns % 2 else aspect
            is_grey = first.format.name.startswith(("gray", "mono", "ya"))
            self.is_deep: bool = first.format.components[0].bits > (8 if is_grey else 10)
            self._format = _LAYOUTS[1 if grey or is_grey else 3, 1 + self.is_deep]
            self.shape = self._as_array(first).shape

    def frames(self) -> Generator[Array, None, None]:
        with self._opened() as (container, stream):
            reformatter = av.video.reformatter.VideoReformatter()  # one for all frames: it is slow to set up
            for number, frame in enumerate(container.decode(stream), 1):
                if frame.is_corrupt:
                    raise InputError(f"{self.path} is damaged at frame {number:,}. Copy or export it again.")
                yield self._as_array(reformatter.reformat(frame, *self._size, self._format))

    def warn_if_cut_short(self, n_frames: int) -> None:
        if n_frames < 0.95 * self.expected_frames - 2:
            warnings.warn(
                f"{self.path} ends after {n_frames:,} of the {self.expected_frames:,} frames that its header lists. "
                "It may have been cut short.",
                stacklevel=2,
            )

    def _as_array(self, frame: Any) -> Array:
        return np.ascontiguousarray(np.rot90(np.atleast_3d(frame.to_ndarray(format=self._format)), self._turns))

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            # Local files only: FFmpeg would otherwise take a name, or a playlist inside the file, as an address.
            with av.open(f"file:{self.path}", options={"protocol_whitelist": "file"}) as file:
                if not file.streams.video or file.streams.video[0].codec_context is None:
                    raise InputError(f"{self.path} has no video stream that FFmpeg can decode. Name a video file.")
                yield file, file.streams.video[0]
        except av.FFmpegError as error:
            raise InputError(
                f"{self.path} is damaged, or is not a video ({error.strerror}). Copy or export it again."
            ) from None


def _fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)


def check_video_name(path: Path, deep: bool = False) -> None:
    suffixes = [suffix for suffix in _CONTAINERS if not (deep and suffix == ".mov")]
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"Cannot write a {'16-bit ' * deep}video to {path}. End its name in one of {', '.join(suffixes)}."
        )


@contextmanager
def encoding(path: Path, like: Clip, deep: bool = False) -> Iterator[Callable[[Array], None]]:
    """Yield the function that appends a frame to a video with the size and rate of `like`: H.264, or if `deep` FFV1."""
    file = av.open(f"file:{path}", "w", format=_CONTAINERS[path.suffix.lower()])
    try:
        height, width, channels = like.shape
        stream: Any = file.add_stream(
            "ffv1" if deep else "libx264", like.rate.limit_denominator(60_000), {} if deep else _H264
        )
        codec, reformatter = stream.codec_context, av.video.reformatter.VideoReformatter()
        codec.width, codec.height, codec.sample_aspect_ratio = width, height, like.pixel_aspect
        if deep:
            codec.pix_fmt = _LAYOUTS[channels, 2]
        else:
            codec.pix_fmt = "yuv444p" if (width | height) & 1 else "yuv420p"  # halved chroma needs even sides
            codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE

        def append(pixels: Array) -> None:
            planes = pixels[..., 0] if pixels.shape[2] == 1 else pixels
            frame = av.VideoFrame.from_numpy_buffer(planes, _LAYOUTS[pixels.shape[2], pixels.itemsize])
            if not deep:
                frame = reformatter.reformat(
                    frame, format=codec.pix_fmt, src_color_range="JPEG", dst_color_range="MPEG"
                )
            file.mux(stream.encode(frame))

        yield append
        file.mux(stream.encode())
        file.close()
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(av.FFmpegError):  # after a failure, such as a full disk, the first error is the one to show
            file.close()
