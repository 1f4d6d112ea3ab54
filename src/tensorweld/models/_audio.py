"""Sound from a file or an array, as blocks of one channel at a chosen rate."""

from __future__ import annotations

import contextlib
import numbers
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

import tensorweld as tw
from tensorweld.models._checkpoint import optional

Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]

_MOST_CHANNELS = 64  # an array with more has its axes the other way round
# A program that writes to a pipe cannot go back to its header, and claims about 2 or 4 GiB there.
_UNKNOWN_LENGTHS = (range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32))


def blocks(audio: Any, rate: int | None, wanted: int) -> Iterator[Floats]:
    """The mean of the channels, at `wanted` samples a second. `rate` is that of an array."""
    if not isinstance(audio, str | os.PathLike):
        samples, rate = _checked(audio), wanted if rate is None else rate
        if not isinstance(rate, numbers.Integral) or isinstance(rate, bool) or rate < 1:
            raise tw.InputError(f"rate must be a whole number of samples a second, not {rate!r}")
        step = _block_length(rate, samples.shape[1])
        pieces = (samples[n : n + step] for n in range(0, len(samples), step))
        yield from _resampled(_mixed(pieces, "the array"), rate, wanted)
    elif rate is not None:
        raise tw.InputError("rate is for an array of samples; a file gives its own")
    else:
        name = os.fspath(audio)
        with opened(name) as sound:
            yield from _resampled(_mixed(_read(sound, name), name), sound.samplerate, wanted)


@contextlib.contextmanager
def opened(name: str) -> Iterator[Any]:
    """A sound file whose header is in order."""
    soundfile = optional("soundfile")
    with open(name, "rb") as file:  # Python says why a file cannot be opened; the library does not
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and not status.st_size:
            raise tw.InputError(f"{name} is empty")
        try:
            # The library closes a descriptor that it cannot read, even if it is told not to.
            sound = soundfile.SoundFile(name if os.name == "nt" else os.dup(file.fileno()))
        except soundfile.LibsndfileError as error:
            cause = (
                "is not audio in a known format, such as WAV, FLAC, Ogg or MP3"
                if error.code == 1
                else f"is cut short or damaged: {error.error_string}"
            )
            raise tw.InputError(f"{name} {cause}") from None
        with sound:
            _refuse_if_cut(sound.extra_info, name)
            if not sound.frames:
                raise tw.InputError(f"{name} holds no samples")
            yield sound


def _refuse_if_cut(log: str, name: str) -> None:
    """The library reads what there is of a cut file, and owns up only in its log."""
    counts = re.search(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)", log)
    if counts and (present := int(counts[1])) < (claimed := int(counts[2])):  # RF64, a long WAV
        raise tw.InputError(
            f"{name} is cut short: it promises {claimed:,} samples, and holds {present:,}"
        )
    sizes = r"\s*: (\d+)(?: \(should be (\d+)\))?"
    # Some programs get the outer size wrong, so it counts only if tags have filled the log.
    found = re.search(rf"^\s*(?:data|SSND){sizes}", log, re.M) or re.search(f"RIFF{sizes}", log)
    if found and found[2]:
        claimed, present = int(found[1]), int(found[2])
        if claimed > present and not any(claimed in span for span in _UNKNOWN_LENGTHS):
            raise tw.InputError(
                f"{name} is cut short: it promises {claimed:,} bytes, and holds {present:,}"
            )


def _read(sound: Any, name: str) -> Iterator[Floats]:
    step = _block_length(sound.samplerate, sound.channels)
    try:
        while len(block := sound.read(step, "float32", always_2d=True)):
            yield block
    except optional("soundfile").LibsndfileError as error:
        raise tw.InputError(f"{name} is cut short or damaged: {error.error_string}") from None


def _block_length(rate: int, channels: int) -> int:
    """Small both before resampling and after it."""
    return min(10 * rate, (1 << 20) // channels)


def _checked(audio: Any) -> Floats:
    samples = np.asarray(audio)
    if samples.dtype.kind != "f":
        raise tw.InputError(
            f"audio is a file's path, or samples as floats from -1 to 1, not {samples.dtype}"
        )
    if samples.ndim == 1:
        return samples[:, None]
    if samples.ndim != 2 or not 0 < samples.shape[1] <= _MOST_CHANNELS:
        raise tw.InputError(f"samples must be [time] or [time, channels], not {samples.shape}")
    return samples


def _mixed(pieces: Iterator[Floats], name: str) -> Iterator[Floats]:
    empty = True
    for piece in pieces:
        with np.errstate(over="ignore", invalid="ignore"):
            block = piece.mean(1, np.float32)
        if not np.isfinite(block).all():
            raise tw.InputError(f"{name} holds samples that are not finite")
        empty = False
        yield block
    if empty:
        raise tw.InputError(f"{name} holds no samples")


def _resampled(pieces: Iterator[Floats], rate: int, wanted: int) -> Iterator[Floats]:
    if rate == wanted:
        yield from pieces
        return
    resampler = optional("soxr").ResampleStream(rate, wanted, 1)
    yield from map(resampler.resample_chunk, pieces)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
