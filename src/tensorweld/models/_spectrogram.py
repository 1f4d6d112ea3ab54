"""Whisper's features: the logarithm of the power in each mel band, frame by frame."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorweld.models._audio import Floats, blocks
from tensorweld.models._checkpoint import Checkpoint, CheckpointError

_SETTINGS = "preprocessor_config.json"
_DECADES = 8  # whatever is further below the loudest point is raised to there
_IN_MEMORY = 16 << 20  # bytes, or about nine minutes; more goes to a temporary file


@dataclass(frozen=True)
class Spectrogram:
    """That of a whole recording, whose loudest point must be known before any part is used."""

    store: IO[bytes]
    frames: int
    loudest: float
    window_shape: tuple[int, int]

    def window(self, start: int) -> Floats:
        """`[bands, frames]` from frame `start` on, with zeros after the recording's end."""
        bands, frames = self.window_shape
        self.store.seek(4 * bands * start)
        rows = np.frombuffer(self.store.read(4 * bands * frames), np.float32).reshape(-1, bands)
        window = np.zeros(self.window_shape, np.float32)
        window[:, : len(rows)] = (np.maximum(rows.T, self.loudest - _DECADES) + 4) / 4
        return window


class Analyser:
    """Makes spectrograms as a checkpoint says.

    Attributes:
        frames: how many the encoder takes at once.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.settings(_SETTINGS)
        for key in ("dither", "do_normalize", "padding_value"):
            if settings.get(key):
                raise checkpoint.unsupported("the setting", key)
        if (side := settings.get("padding_side", "right")) != "right":
            raise checkpoint.unsupported("the padding_side", side, ["right"])

        def whole(key: str, default: int) -> int:
            if type(value := settings.get(key, default)) is not int or not 0 < value <= 1 << 20:
                raise CheckpointError(f"{checkpoint.name}: {key} in {_SETTINGS} is {value!r}")
            return value

        self.bands = checkpoint.size("num_mel_bins", 80)
        self.frames = 2 * checkpoint.size("max_source_positions", 1500)
        self.rate, self.hop = whole("sampling_rate", 16000), whole("hop_length", 160)
        self._span = whole("n_fft", 400)
        if self._span % 2 or not self.hop <= self._span <= self.frames * self.hop:
            raise checkpoint.unsupported("the n_fft", self._span)
        made = whole("feature_size", self.bands), whole("chunk_length", 30) * self.rate // self.hop
        if made != (self.bands, self.frames):
            raise CheckpointError(
                f"{checkpoint.name}: {_SETTINGS} makes features of shape {made}, and config.json "
                f"takes {(self.bands, self.frames)}"
            )
        self._taper = np.hanning(self._span + 1)[:-1]
        self._filters = _mel_filters(self.bands, np.fft.rfftfreq(self._span, 1 / self.rate))

    @contextlib.contextmanager
    def analysed(self, audio: Any, rate: int | None) -> Iterator[Spectrogram]:
        """Reads all of `audio`, so that a fault at its end is found before any work is done."""
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as store:
            frames, loudest = 0, -math.inf
            for spans in self._spans(blocks(audio, rate, self.rate)):
                power = np.abs(np.fft.rfft(spans * self._taper)) ** 2
                rows = np.log10(np.maximum(power @ self._filters, 1e-10)).astype(np.float32)
                store.write(rows.tobytes())
                frames, loudest = frames + len(rows), max(loudest, float(rows.max()))
            yield Spectrogram(store, frames, loudest, (self.bands, self.frames))

    def _spans(self, samples: Iterator[Floats]) -> Iterator[Floats]:
        """The samples around each frame. Silence fills one window, and both ends are mirrored."""
        half, least = self._span // 2, self.frames * self.hop
        held = np.empty(0, np.float32)
        while len(held) < least and (block := next(samples, None)) is not None:
            held = np.concatenate([held, block])
        held = np.pad(np.pad(held, (0, max(least - len(held), 0))), (half, 0), "reflect")
        for block in samples:
            if len(held) >= self._span + self.hop:
                spans = sliding_window_view(held, self._span)[:: self.hop][:-1]
                yield spans
                held = held[len(spans) * self.hop :]
            held = np.concatenate([held, block])
        yield sliding_window_view(np.pad(held, (0, half), "reflect"), self._span)[:: self.hop][:-1]


def _mel_filters(bands: int, frequencies: Any) -> Any:
    """Triangles of equal area up to 8 kHz, evenly spaced on Slaney's scale."""
    growth = math.log(6.4) / 27  # the scale is linear up to 15 mels, which is 1 kHz
    mels = np.linspace(0, 15 + math.log(8) / growth, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    corners = sliding_window_view(edges, 3)
    return np.stack([np.interp(frequencies, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners], 1)
