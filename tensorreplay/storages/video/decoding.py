"""Frames of video files by their time, through a bounded set of open decoders."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from tensorreplay import interrupts
from tensorreplay.errors import plain

if TYPE_CHECKING:
    from av import VideoFrame

SECOND = 1_000_000
"""A reference to a frame is two integers: the number of its file, and its time in these parts."""
_MOST_OPEN, _MOST_OPEN_PIXELS = 128, 1 << 25
_PIXELS_PER_THREAD, _MOST_THREADS = 1 << 21, 8
_ONLY_VIDEOS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}
"""FFmpeg also opens playlists, which lead to other files and hosts."""


class Videos(NamedTuple):
    """Files below a folder, each with its size. A frame may lie `tolerance` seconds off."""

    folder: str
    files: Sequence[tuple[str, int]]
    tolerance: float

    def frames(self, references: np.ndarray, size: Sequence[int]) -> torch.Tensor:
        """Return the frames of [N, 2] references, as uint8 [N, 3, *size]. Each is decoded once."""
        out = torch.empty((len(references), 3, *size), dtype=torch.uint8, device="cpu")
        if not len(references):
            return out
        order, pixels = np.lexsort(references.T[::-1]), out.numpy()
        numbers, times = references[order].T

        def fill(share: np.ndarray) -> None:
            for run in np.split(share, np.flatnonzero(np.diff(numbers[share])) + 1):
                self._fill(int(numbers[run[0]]), times[run].tolist(), order[run].tolist(), pixels)

        # Threads part at gaps only, as each has to begin at a key frame.
        gaps = np.flatnonzero((np.diff(numbers) != 0) | (np.diff(times) > SECOND)) + 1
        work = len(order) * max(math.prod(size), _POOL.recent_pixels) // _PIXELS_PER_THREAD
        threads = min(_most_threads(), len(gaps) + 1, work)
        if threads < 2:
            fill(np.arange(len(order)))
        else:
            cuts = gaps[np.arange(1, threads) * (len(gaps) + 1) // threads - 1]
            with ThreadPoolExecutor(threads) as workers:
                list(workers.map(fill, np.split(np.arange(len(order)), cuts)))
        return out

    def _fill(self, number: int, times: list[int], rows: list[int], out: np.ndarray) -> None:
        name, nbytes = self.files[number]
        with opened(os.path.join(self.folder, name), nbytes) as decoder:
            for place, (time, row) in enumerate(zip(times, rows, strict=True)):
                if place and time == times[place - 1]:
                    out[row] = out[rows[place - 1]]
                else:
                    interrupts.poll()
                    out[row] = resized(decoder.at(time / SECOND, self.tolerance), out.shape[2:])


def _most_threads() -> int:
    """Use the cores, as FFmpeg would, unless this is one of several workers."""
    return 1 if torch.utils.data.get_worker_info() else min(os.cpu_count() or 1, _MOST_THREADS)


def resized(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return [H, W, C] as [C, *size]. Bytes are averaged as torchvision does, and depths picked."""
    if image.shape[:2] == tuple(size):
        return image.transpose(2, 0, 1)
    if image.dtype != np.uint8:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(image.shape, size, strict=False)
        )
        return image[np.ix_(rows, columns)].transpose(2, 0, 1)
    batch = torch.from_numpy(np.require(image, None, ["C", "W"]))[None].permute(0, 3, 1, 2)
    scaled = torch.nn.functional.interpolate(batch, tuple(size), mode="bilinear", antialias=True)
    return np.asarray(scaled[0].numpy())


class Decoder:
    """One open file, for one thread at a time."""

    def __init__(self, path: str) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self._file = av.open(path, container_options=_ONLY_VIDEOS)
        if not self._file.streams.video:
            raise ValueError("it has no video stream")
        stream = self._stream = self._file.streams.video[0]
        entries = stream.index_entries
        if len(entries) and entries[-1].pos + entries[-1].size > self._file.size:
            raise ValueError("its end has been cut off")
        stream.codec_context.thread_count = 1  # More would decode ahead after every seek.
        self._tick = float(stream.time_base or 0)
        self.size = stream.codec_context.height, stream.codec_context.width
        self.end = ((stream.start_time or 0) + (stream.duration or math.inf)) * self._tick
        """When the last frame ends, as far as the file's header tells."""
        self._convert = VideoReformatter().reformat
        self._ahead: Iterator[VideoFrame] = iter(())
        self._time, self._reach = -math.inf, 0.0
        """The time of the last frame, and the furthest that one has been from its key frame."""

    def at(self, time: float, tolerance: float) -> np.ndarray:
        """Return the frame at a time in seconds, as RGB of [H, W, 3]."""
        near = tolerance < time - self._time <= self._reach + 6 * tolerance
        frame = self._advance(time - tolerance) if near else None
        for back in (0, 1, math.inf):  # A seek can land late where frames are stored out of order.
            if frame is None or frame.time > time + tolerance:
                frame = self._seek(max(time + tolerance - back, 0), time - tolerance)
        if frame is None or frame.time > time + tolerance:
            raise ValueError(f"it has no frame at {time:.3f} s, so it is too short or has gaps")
        return self._convert(frame, format="rgb24", threads=1).to_ndarray()

    def _seek(self, start: float, earliest: float) -> VideoFrame | None:
        self._file.seek(int(start / self._tick), stream=self._stream)
        self._ahead = self._file.decode(self._stream)
        frame = self._advance(-math.inf)
        if frame is None or frame.time >= earliest:
            return frame
        self._reach = max(self._reach, earliest - frame.time)
        return self._advance(earliest)

    def _advance(self, earliest: float) -> VideoFrame | None:
        for frame in self._ahead:
            if frame.is_corrupt:
                raise ValueError(f"its frame at {frame.time:.3f} s is corrupt")
            self._time = frame.time
            if self._time >= earliest:
                return frame
        return None

    def close(self) -> None:
        self._ahead = iter(())
        self._file.close()


class _Pool:
    """The process's idle decoders, the longest unused first, each under its file's identity."""

    def __init__(self) -> None:
        self.lock, self.recent_pixels = threading.RLock(), 0
        self._idle: list[tuple[object, Decoder]] = []
        self._pixels = 0

    def take(self, identity: object) -> Decoder | None:
        with self.lock:
            for place in reversed(range(len(self._idle))):
                if self._idle[place][0] == identity:
                    return self._pop(place)
        return None

    def put(self, identity: object, decoder: Decoder) -> None:
        with self.lock:
            self._idle.append((identity, decoder))
            self.recent_pixels = math.prod(decoder.size)
            self._pixels += self.recent_pixels
            while len(self._idle) > _MOST_OPEN or self._pixels > _MOST_OPEN_PIXELS:
                self._pop(0).close()

    def _pop(self, place: int) -> Decoder:
        decoder = self._idle.pop(place)[1]
        self._pixels -= math.prod(decoder.size)
        return decoder

    def close(self) -> None:
        """Close all idle decoders."""
        with self.lock:
            while self._idle:
                self._pop(0).close()

    def before_fork(self) -> None:
        """Leave a child no decoder, as the two processes would share its position in the file."""
        self.lock.acquire()
        self.close()

    def in_child(self) -> None:
        self.lock = threading.RLock()


_POOL = _Pool()
close_decoders = _POOL.close
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_POOL.before_fork,
        after_in_parent=lambda: _POOL.lock.release(),
        after_in_child=_POOL.in_child,
    )


@contextlib.contextmanager
def opened(path: str, nbytes: int) -> Iterator[Decoder]:
    """Lend a decoder for a file of this size. Any failure is an `OSError` that names the file."""
    import av

    try:
        found = os.stat(path)
        if found.st_size != nbytes:
            raise ValueError(f"it has changed from {nbytes} to {found.st_size} bytes")
        identity = path, found.st_ino, found.st_mtime_ns
        decoder = _POOL.take(identity) or Decoder(path)
        yield decoder
    except FileNotFoundError:
        raise FileNotFoundError(plain(f"the video {path} is missing")) from None
    except (ValueError, av.FFmpegError) as error:
        raise OSError(plain(f"the video {path} cannot be read: {error}")) from error
    _POOL.put(identity, decoder)
