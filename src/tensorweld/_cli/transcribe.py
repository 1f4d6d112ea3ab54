"""`tensorweld transcribe`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .messages import plain_warnings

# The larger ones are slow on a CPU, the smaller ones weak outside English, and large-v3-turbo
# cannot translate.
_USUAL_MODEL = "openai/whisper-small"


def transcribe(
    file: Annotated[Path, Argument(help="A recording: WAV, FLAC, Ogg or MP3.")],
    model: Annotated[
        str, Option(help="A Hugging Face name, or a folder with config.json.")
    ] = _USUAL_MODEL,
    language: Annotated[
        str | None, Option(help="What is spoken, as fr or French; by default, it is detected.")
    ] = None,
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False,
    device: Annotated[str | None, Option(help="Where to run; by default, the CPU.")] = None,
    threads: Annotated[int | None, Option(min=1, help="Cores to use; by default, all.")] = None,
) -> None:
    """Print what is said in a recording, with a Whisper checkpoint."""
    from tensorweld.models import Transcriber
    from tensorweld.models._audio import opened

    if not file.is_fifo():  # a pipe can be read only once
        with opened(str(file)):
            pass  # a bad file is refused before the model is downloaded
    with plain_warnings():
        transcriber = Transcriber(model, device=device, threads=threads)
        for piece in transcriber.stream(file, language=language, translate=translate or None):
            print(piece, end="", flush=True)
    print()
