"""Ask a real engine, over UCI, for its static evaluations."""

from __future__ import annotations

import os
import queue
import re
import shlex
import shutil
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._data.records import Array
from .._errors import ChessError

_NUMBER = r"(?<![\w.])[-+]?\d+(?:\.\d+)?(?![\w.])"
_LONGEST_LINE, _MOST_LINES = 1 << 16, 10_000
_WINDOWS = os.name == "nt"
_QUITTING = 2  # seconds


class Reading(NamedTuple):
    """How to read a reply: the first group of `pattern` is the evaluation over `unit`."""

    pattern: str = ""  # by default, the reply's only number
    unit: float = 1
    for_white: bool = False


STOCKFISH = Reading(r"NNUE evaluation\s+([-+]?\d+\.\d+)", 361, True)


@dataclass(frozen=True)
class Engine:
    command: str
    options: Mapping[str, str]
    request: str = "eval"
    pattern: str | None = None
    unit: float | None = None
    for_white: bool | None = None
    patience: float = 10  # seconds for each answer


class Answers(NamedTuple):
    name: str
    reading: Reading
    scores: Array  # for the side to move, in the network's own units
    slack: Array  # how far the printing may have moved each


def ask(engine: Engine, fens: Sequence[str]) -> Answers:
    reading, printed = _reading(engine, Reading()), list[str]()
    with _started(engine) as talk:
        greeting = talk.until("uciok", "uci")
        name = next((x.removeprefix("id name ") for x in greeting if x.startswith("id name ")), "")
        talk.until("readyok", *_settings(engine.options, greeting), "isready")
        for fen in fens:
            reply = talk.until("readyok", f"position fen {fen}", engine.request, "isready")
            if not printed and re.search(STOCKFISH.pattern, "\n".join(reply)):
                reading = _reading(engine, STOCKFISH)
            printed.append(_printed(reply, reading))
    turned = [reading.for_white and fen.split()[1] == "b" for fen in fens]
    scores = np.array([*map(float, printed)]) * reading.unit * np.where(turned, -1, 1)
    steps = np.array([10.0 ** -len(x.partition(".")[2]) for x in printed]) * reading.unit
    return Answers(name or engine.command, reading, scores, steps * (0.5 + 1e-9))


def _reading(engine: Engine, usual: Reading) -> Reading:
    """A pattern of one's own comes with none of Stockfish's other habits."""
    given = {"pattern": engine.pattern, "unit": engine.unit, "for_white": engine.for_white}
    own = {key: value for key, value in given.items() if value is not None}
    reading = (Reading() if engine.pattern else usual)._replace(**own)  # type: ignore[arg-type]
    try:
        groups = re.compile(reading.pattern).groups
    except re.error as error:
        raise ChessError(f"{reading.pattern!r} is not a regular expression: {error}") from None
    if reading.pattern and groups < 1:
        raise ChessError(
            f"{reading.pattern!r} needs brackets around the number, as in 'eval (\\S+)'"
        )
    if not 0 < reading.unit < np.inf:
        raise ChessError(f"the unit must be positive, not {reading.unit}")
    return reading


def _settings(options: Mapping[str, str], greeting: Sequence[str]) -> Iterator[str]:
    found = (re.match(r"option name (.+?) type ", line) for line in greeting)
    known = {match[1].lower(): match[1] for match in found if match}
    for name, value in options.items():
        if name.lower() not in known:  # engines ignore those, and would use another network
            listed = ", ".join(known.values()) or "none"
            raise ChessError(f"the engine has no option {name!r}; it has {listed}")
        if len(f"{value} ".splitlines()) > 1:
            raise ChessError(f"the value of {name} must be one line, not {value!r}")
        yield f"setoption name {known[name.lower()]} value {value}"


def _printed(reply: Sequence[str], reading: Reading) -> str:
    text = "\n".join(reply)
    if reading.pattern:
        found = [match[1] or ""] if (match := re.search(reading.pattern, text, re.M)) else []
    else:
        own = [line for line in reply if not line.startswith("info ")]
        found = re.findall(_NUMBER, "\n".join(own)) or re.findall(_NUMBER, text)
    if len(found) != 1 or not re.fullmatch(_NUMBER, found[0].strip()):
        wanted = f"a number at {reading.pattern!r}" if reading.pattern else "one number"
        raise ChessError(
            f"expected {wanted} in the engine's evaluation, but found {_ending(reply)}; say how "
            "to ask and read with --eval-command and --eval-pattern"
        )
    return str(found[0].strip())


def _ending(lines: Sequence[str]) -> str:
    return repr(" | ".join([x for x in lines if x][-4:])[-400:]) if any(lines) else "nothing"


class _Talk:
    def __init__(self, process: subprocess.Popen[str], patience: float) -> None:
        self._process, self._patience = process, patience
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_LINES)
        threading.Thread(target=self._listen, name="tensorweld-engine", daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output, suppress(queue.Full):
            while line := output.readline(_LONGEST_LINE):
                self._lines.put(line.strip(), timeout=self._patience)
            self._lines.put(None, timeout=self._patience)

    def say(self, *lines: str) -> None:
        assert self._process.stdin
        with suppress(OSError):  # its last words tell more than a broken pipe does
            print(*lines, sep="\n", file=self._process.stdin, flush=True)

    def until(self, last: str, *commands: str) -> list[str]:
        """The lines that answer `commands`."""
        self.say(*commands)
        reply, deadline = deque[str](maxlen=_MOST_LINES), time.monotonic() + self._patience
        asked = " and ".join(map(repr, commands))
        while (left := deadline - time.monotonic()) > 0:
            with suppress(queue.Empty):
                if (line := self._lines.get(timeout=left)) == last:
                    return list(reply)
                if line is None:
                    raise ChessError(
                        f"the engine {self._fate()} after {asked}; it had said {_ending([*reply])}"
                    )
                reply.append(line)
        raise ChessError(
            f"the engine hangs: no {last} came within {self._patience:g} s of {asked}; it had "
            f"said {_ending([*reply])}"
        )

    def _fate(self) -> str:
        try:
            status = self._process.wait(_QUITTING)
        except subprocess.TimeoutExpired:
            return "closed its output"
        return f"died of signal {-status}" if status < 0 else f"ended with status {status}"


@contextmanager
def _started(engine: Engine) -> Iterator[_Talk]:
    if not 0 < engine.patience <= 86_400:
        raise ChessError(f"the timeout must be positive, and at most a day, not {engine.patience}")
    try:
        whole = shutil.which(engine.command)  # a path may have spaces
        # On Windows a program splits its own command line.
        words = [whole] if whole else engine.command if _WINDOWS else shlex.split(engine.command)
        pipes = subprocess.PIPE, subprocess.PIPE, subprocess.STDOUT
        process = subprocess.Popen(
            words or [""], -1, None, *pipes, encoding="utf-8", errors="replace"
        )
    except (OSError, ValueError) as error:
        raise ChessError(f"cannot start the engine {engine.command!r}: {error}") from None
    try:
        yield (talk := _Talk(process, engine.patience))
        talk.say("quit")
        with suppress(subprocess.TimeoutExpired):
            process.wait(_QUITTING)
    finally:
        process.kill()
        process.wait()
        with suppress(OSError):
            assert process.stdin
            process.stdin.close()
