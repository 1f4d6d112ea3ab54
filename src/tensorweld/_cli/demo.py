"""`tensorweld demo`."""

from __future__ import annotations

import os
import shlex
import subprocess
from pathlib import Path
from typing import Annotated

from typer import Option

from tensorweld._errors import OutputExistsError
from tensorweld._files import atomic_output

from .evaluate import START
from .messages import plain_warnings

POSITIONS = {
    "the starting position": START,
    "a queen up": START.replace("rnbqkbnr", "rnb1kbnr"),
    "a rook down": START.replace("RNBQKBNR w KQ", "1NBQKBNR w K"),
}


def demo(
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("tensorweld-demo"),
    device: Annotated[str, Option(help="Where to train.")] = "cpu",
    threads: Annotated[int | None, Option(help="How many threads [every core].")] = None,
) -> None:
    """Train a small chess network on the positions that come with tensorweld."""
    from tensorweld import chess, optim

    export, drawing = out / "quantised.bin", out / "graph.dot"
    for path in () if any(out.glob("demo-*/checkpoint.json")) else (export, drawing):
        if path.exists():
            raise OutputExistsError(f"{path} is not from an earlier demo; choose another --out")
    sample = chess.load_sample()
    print(
        f"A (768 -> 128)x2 -> 1 network learns from {len(sample.training):,} positions of "
        f"Stockfish self-play; {len(sample.held_out):,} from other games are held out."
    )
    # Strong decay, since the network has a weight for every two positions of the sample.
    optimiser = optim.AdamW(weight_decay=1.0, bias_correction=False, weight_limits=(-1.98, 1.98))
    recipe = chess.Recipe(
        batches=44,
        batch_size=4096,
        lr=chess.schedules.CosineDecay(3e-4, 5e-5),
        wdl=0.0,
        optimiser=optimiser,
    )
    with plain_warnings():
        result = chess.train(
            chess.standard_network("small", name="demo"),
            sample.training,
            out,
            recipe,
            validation=sample.held_out,
            overwrite=True,
            device=device,
            threads=threads,
        )
    with atomic_output(export) as file:
        file.write((result.checkpoint / export.name).read_bytes())
    with atomic_output(drawing) as file:
        file.write(result.model.graph.dot().encode())
    first, last = result.log[0], result.log[-1]
    print(f"training loss went from {first.loss:.6f} to {last.loss:.6f}")
    print(f"held-out loss went from {first.validation_loss:.6f} to {last.validation_loss:.6f}")
    scores = chess.QuantisedNetwork(export).evaluate(list(POSITIONS.values()))
    for name, score in zip(POSITIONS, scores, strict=True):
        print(f"{score:+6d} centipawns: {name}")
    print(f"wrote {export}, {drawing} and {out / 'demo.loss.svg'}")
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    print("try:", join(["tensorweld", "eval", str(export), "startpos"]))
