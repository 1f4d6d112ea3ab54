"""The training run."""

from __future__ import annotations

import hashlib
import json
import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorweld._errors import OutputExistsError
from tensorweld._files import PathLike
from tensorweld._flags import check_flags

from .._data.reading import Dataset, Sources
from .._data.records import Array
from .._data.stream import Stream
from .._errors import ChessError, DivergedError, QuantisationError, TrainingWarning
from .._networks.export import quantise, warn_of_overflow
from .._networks.network import Network
from .checkpoints import INDEX, Checkpoint, LogRow, load_checkpoint
from .display import Display
from .optimiser_state import OptimiserState, load_optimiser_state
from .recipe import Model, Recipe, Timetable, describe_defaults, describe_run
from .run_folder import RunFolder
from .without_results import check_wdl, checked_for_results


class TrainingResult(NamedTuple):
    """A finished run: its last checkpoint's folder, a row for each superbatch, and the model."""

    checkpoint: Path
    log: list[LogRow]
    model: Model


def train(
    network: Network,
    data: Dataset | Sources,
    out: PathLike,
    recipe: Recipe | None = None,
    *,
    validation: Dataset | Sources | None = None,
    start_from: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    bullet_state: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    quiet: bool = False,
    comm: Any = None,
) -> TrainingResult:
    """Train `network`, and write checkpoints to `out/<name>-<superbatch>`, with a log and a plot.

    Ctrl-C saves a checkpoint and then raises `KeyboardInterrupt`. A loss that is not finite raises
    `DivergedError`.

    Args:
        validation: positions whose loss is measured after each superbatch.
        start_from: a checkpoint, ours or bullet's, whose weights and moments a new run starts with.
        resume: go on from the newest whole checkpoint in `out`, if there is one.
        overwrite: replace an earlier run of this name, once this one has a whole checkpoint.
        bullet_state: put bullet's `optimiser_state` in each checkpoint as well.
        quiet: print nothing.
        comm: an mpi4py communicator whose ranks share each batch. Rank 0 prints and saves.
    """
    check_flags("train", resume=resume, overwrite=overwrite, bullet_state=bullet_state, quiet=quiet)
    if resume and overwrite:
        raise ChessError("resume and overwrite contradict each other; choose one")
    recipe, folder = recipe or Recipe(), RunFolder(Path(out), network.name)
    model = Model(network, recipe, device=device, threads=threads, comm=comm)
    ranks = model.trainer.ranks
    run = _Run(network, recipe, model, _dataset(data, recipe.seed), folder, bullet_state, quiet)
    if validation is not None:
        run.hold_out(_dataset(validation, recipe.seed))
    with ExitStack() as claim, run.display:
        ranks.on_first(claim.enter_context, folder.claimed())
        if (earlier := ranks.on_first(folder.places)) and not (resume or overwrite):
            raise OutputExistsError(
                f"{folder.checkpoint(earlier[0])} is from an earlier run; continue it with "
                "--resume, replace it with --overwrite, or choose another folder with --out"
            )
        newest = ranks.on_first(folder.newest) if resume else None
        if newest and ranks.on_first(run.was_to_replace, newest[1]):
            run.display.say(f"{newest[0]} is from the run that this one is to replace")
            newest, overwrite = None, True
        if newest:
            run.restore(*newest)
            del newest
        elif start_from is not None:
            ranks.on_first(_start_from, Path(start_from), model)
        elif resume:
            run.display.say(f"{out} has no checkpoint of {network.name}; starting afresh")
        last = run.finish(replacing=overwrite)
    return TrainingResult(last, run.log, model)


class _Run:
    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        model: Model,
        data: Dataset,
        folder: RunFolder,
        bullet_state: bool,
        quiet: bool,
    ) -> None:
        self.network, self.recipe, self.model = network, recipe, model
        self.folder, self.bullet_state, self.ranks = folder, bullet_state, model.trainer.ranks
        self.timetable = Timetable(recipe, data)
        self.data = checked_for_results(data, network, recipe, self.timetable)
        self.display = Display(self.timetable, recipe.batch_size, quiet or self.ranks.rank > 0)
        self.settings = describe_run(network, recipe, self.timetable) | {"validation": "None"}
        self.settings |= {f"shape of {n}": str(x) for n, x in model.graph.weight_shapes.items()}
        self.held_out: Array | None = None
        self.steps, self.loss_sum = 0, 0.0
        self.log: list[LogRow] = []
        self.position: Mapping[str, object] | None = None
        self.saved: Path | None = None

    def hold_out(self, data: Dataset) -> None:
        data = checked_for_results(data, self.network, self.recipe, self.timetable)
        with Stream(data, self.recipe.validation_size, buffer_size=0, loop=False) as stream:
            self.held_out = records = next(stream)
        digest = hashlib.sha256(records.tobytes()).hexdigest()[:12]
        self.settings["validation"] = f"{len(records):,} positions with hash {digest}"

    def was_to_replace(self, earlier: Checkpoint) -> bool:
        """Whether this is a run that stopped before it could take the place of `earlier`'s."""
        if (successor := self.folder.successor()) is None:
            return False
        with Stream(self.data, 1, buffer_size=self.recipe.buffer_size) as stream:
            own = _identity(self.settings, stream.position)
        before = _identity(earlier.settings, earlier.position)
        if own in (successor, before):
            return own == successor
        extends_successor = not _changes(successor, own)
        if extends_successor and not _changes(before, own):
            raise ChessError(
                "these settings extend both the run that has checkpoints and one that was to "
                f"replace it; delete {self.folder.note} to resume the first, or use --overwrite"
            )
        return extends_successor

    def restore(self, path: Path, checkpoint: Checkpoint) -> None:
        usual = {n: x for n, x in describe_defaults(self.recipe).items() if n in self.settings}
        _refuse_changes(path, usual | checkpoint.settings, self.settings)
        self.model.graph.set_weights(checkpoint.weights)
        self.model.trainer.set_state(checkpoint.state, checkpoint.optimiser_steps)
        self.steps, self.loss_sum, self.log = checkpoint.steps, checkpoint.loss_sum, checkpoint.log
        self.position, self.saved = checkpoint.position, path

    def finish(self, replacing: bool) -> Path:
        size, buffer_size = self.recipe.batch_size, self.recipe.buffer_size
        with Stream(self.data, size, buffer_size=buffer_size, position=self.position) as stream:
            self.ranks.require_same(self.settings | stream.position["settings"])
            if replacing:
                identity = _identity(self.settings, stream.position)
                self.ranks.on_first(self.folder.begin_replacing, identity)
            else:
                self.ranks.on_first(self.folder.stop_replacing, self.log)
            if self.steps == self.timetable.steps:
                self.display.say(f"{self.saved} has finished already; there is nothing to do")
            else:
                self.ranks.on_first(self._announce)
                self._train(stream)
                self.display.say(str(stream.counts))
        self.ranks.on_first(self.folder.remove_interruptions, before=(self.timetable.last, 0))
        return self.folder.checkpoint((self.timetable.last, 0))

    def _announce(self) -> None:
        graph, timetable = self.model.graph, self.timetable
        count = sum(map(math.prod, graph.weight_shapes.values()))
        chosen = " (from the data's size)" if self.recipe.batches is None else ""
        ranks = f", {self.ranks.size} ranks" if self.ranks.size > 1 else ""
        self.display.say(
            f"training {self.network.name} ({count:,} weights) on {graph.device}{ranks}: "
            f"{timetable.last:,} superbatches of {timetable.batches:,} batches{chosen} of "
            f"{self.recipe.batch_size:,} positions, lr {self.settings['lr']}, "
            f"wdl {self.settings['wdl']}"
        )
        if self.saved:
            self.display.say(f"resuming from {self.saved}")
        if "book" in self.data.formats and timetable.least_wdl < 1:
            _warn("a book has no scores, so with wdl below 1 its positions are pulled to a draw")
        optimiser, shapes = self.model.trainer.optimiser, graph.weight_shapes
        blanks = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
        limits = {name: optimiser.for_tensor(name).weight_limits for name in shapes}
        warn_of_overflow(blanks, self.network.save_list, limits)

    def _train(self, stream: Stream) -> None:
        first = self.steps
        self._await_batch(stream)  # with nothing to save yet, Ctrl-C need not be put off
        self.display.filled()
        with _interruptions() as interrupted:
            while self.steps < self.timetable.steps:
                self._step(stream)
                if self.steps == first + 1:  # compiling is over
                    self.display.start_clock(self.steps, stream.waited)
                done, batch = divmod(self.steps, self.timetable.batches)
                if batch:
                    self.display.batch(self.steps, stream.waited, self.loss_sum / batch)
                else:
                    self._end_superbatch(stream)
                if self.steps < self.timetable.steps:
                    self._await_batch(stream, interrupted.is_set)
                asked = self.ranks.total(interrupted.is_set())  # a signal may reach only one rank
                stopping = asked and self.steps < self.timetable.steps
                due = done % self.recipe.save_every == 0 or done == self.timetable.last
                if stopping or (due and not batch):
                    self.saved = self.ranks.on_first(self._save, stream)
                if stopping:
                    self.display.say("interrupted; the same command with --resume goes on")
                    raise KeyboardInterrupt
                if not batch:
                    self.display.start_clock(self.steps, stream.waited)

    def _await_batch(self, stream: Stream, give_up: Callable[[], bool] = lambda: False) -> None:
        before = stream.waited
        while not give_up() and not stream._wait():
            if size := self.recipe.buffer_size:
                self.display.filling(stream._loader.filled, size, stream.waited - before)

    def _step(self, stream: Stream) -> None:
        lr, wdl = self.timetable.at(self.steps)
        check_wdl(self.data, wdl)
        records = next(stream)
        share = self.model.batch(records[self.ranks.share(len(records))], wdl)
        loss = self.model.trainer.step_share(share, lr, len(records))
        self.steps += 1
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is not finite ({loss})")
        self.loss_sum += loss

    def _end_superbatch(self, stream: Stream) -> None:
        pace, batches = self.display.pace(self.steps, stream.waited), self.timetable.batches
        lr, wdl = self.timetable.at(self.steps - 1)
        positions, loss = self.steps * self.recipe.batch_size, self.loss_sum / batches
        self.log.append(
            LogRow(self.steps // batches, positions, lr, wdl, loss, self._validate(wdl))
        )
        self.loss_sum = 0.0
        self.ranks.on_first(self.folder.write_log, self.log)
        self.display.superbatch(self.log[-1], pace)

    def _validate(self, wdl: float) -> float | None:
        if self.held_out is None:
            return None
        size = max(self.recipe.batch_size, 4096)
        starts = range(0, len(self.held_out), size)[self.ranks.rank :: self.ranks.size]
        parts = (self.held_out[start : start + size] for start in starts)
        losses = (self.model.graph.loss(self.model.batch(part, wdl)) * len(part) for part in parts)
        return self.ranks.total(sum(losses)) / len(self.held_out)

    def _save(self, stream: Stream) -> Path:
        weights, trainer = self.model.graph.get_weights(copy=False), self.model.trainer
        state, place = trainer.get_state(copy=False), divmod(self.steps, self.timetable.batches)
        for noun, arrays in {"value": weights, **state}.items():
            for name in (name for name, array in arrays.items() if not np.isfinite(array).all()):
                raise self._diverged(f"some of the {noun} of {name} is not finite")
        path, export = self.folder.checkpoint(place), None
        try:
            export = quantise(weights, self.network.save_list)
        except QuantisationError as error:
            _warn(f"{error}; {path} has the float weights, but no quantised.bin")
        facts = trainer.steps, self.steps, self.loss_sum, self.log, self.settings, stream.position
        self.folder.save(place, Checkpoint(weights, state, *facts), export, self.bullet_state)
        self.display.say(f"saved {path}")
        return path

    def _diverged(self, symptom: str) -> DivergedError:
        done, batch = divmod(self.steps - 1, self.timetable.batches)
        kept = f"the last good checkpoint is {self.saved}" if self.saved else "nothing was saved"
        return DivergedError(
            f"training stopped: {symptom} at batch {batch + 1} of superbatch "
            f"{done + 1}; {kept}. Try a lower learning rate"
        )


def _dataset(data: Dataset | Sources, seed: int) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset(data, seed=seed)


def _warn(message: str) -> None:
    warnings.warn(message, TrainingWarning, stacklevel=2)


def _identity(settings: Mapping[str, str], position: Mapping[str, Any]) -> dict[str, str]:
    """All that tells one run from another."""
    return {**settings, "data": json.dumps(position["settings"], sort_keys=True)}


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The settings that differ, but for a later last superbatch."""
    changed = [name for name in {**now, **before} if before.get(name) != now.get(name)]
    if int(now["superbatches"]) > int(before["superbatches"]):
        changed.remove("superbatches")
    return changed


def _refuse_changes(path: Path, before: Mapping[str, str], now: Mapping[str, str]) -> None:
    changed = _changes(before, now)
    causes = [name for name in changed if not name.startswith("shape of ")] or changed
    if causes:
        changes = (
            f"{n} was {before.get(n, 'unset')} and is now {now.get(n, 'unset')}" for n in causes
        )
        raise ChessError(f"cannot resume {path}: {'; '.join(changes)}")


def _start_from(path: Path, model: Model) -> None:
    source: OptimiserState
    if (path / INDEX).exists():
        checkpoint = load_checkpoint(path)
        source, steps = checkpoint.optimiser_state(), checkpoint.optimiser_steps
        if set(source.weights) != set(model.graph.weight_shapes):
            raise ChessError(
                f"{path} holds {sorted(source.weights)}, not {sorted(model.graph.weight_shapes)}"
            )
    else:
        source = load_optimiser_state(path, model.graph.weight_shapes)
        steps = max(source.steps.values(), default=0)
    model.graph.set_weights(source.weights)
    state = model.trainer.get_state()
    for slot, arrays in state.items():
        found = getattr(source, slot, {}) or (source.weights if slot == "slow" else {})
        arrays.update({name: found[name] for name in arrays if name in found})
    model.trainer.set_state(state, steps)


@contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Put off Ctrl-C and SIGTERM until between two steps. A second one acts at once."""
    asked = threading.Event()

    def note(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
