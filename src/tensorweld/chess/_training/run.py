"""The training run."""

from __future__ import annotations

import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorweld import IndexRangeError, TensorweldError
from tensorweld._errors import OutputExistsError
from tensorweld._files import PathLike
from tensorweld._flags import check_flags

from .._data.positions import Positions
from .._data.reading import Dataset, Sources
from .._data.stream import Stream
from .._errors import ChessError, DataError, DivergedError, QuantisationError, TrainingWarning
from .._integers.description import Description
from .._integers.opening import engines_scale
from .._integers.tracing import traced
from .._networks.export import quantise
from .._networks.network import Network
from . import transfer
from .averaging import Average
from .cautions import caution
from .checkpoints import Checkpoint, LogRow, StoredCheckpoint, open_checkpoint, read_all
from .display import Display
from .held_out import HeldOut
from .identity import changes, describe_run, identity, refuse_changes, with_later_defaults
from .interruptions import interruptions
from .model import Model, Superbatch
from .recipe import Recipe
from .run_folder import RunFolder
from .tensor_file import pieces
from .timetable import PlannedStage, Timetable, dataset_of
from .tuning import settle_choices
from .without_results import check_wdl, checked_for_results


class TrainingResult(NamedTuple):
    """A finished run: its last checkpoint's folder, a row for each superbatch, and the model."""

    checkpoint: Path
    log: list[LogRow]
    model: Model


def train(
    network: Network,
    data: Dataset | Sources | None,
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
    deterministic: bool | None = None,
) -> TrainingResult:
    """Train `network`, and write checkpoints to `out/<name>-<superbatch>`, with a log and a plot.

    Ctrl-C saves a checkpoint and then raises `KeyboardInterrupt`, and bad data is likewise raised
    after saving. A loss that is not finite raises `DivergedError`.

    Args:
        data: may be None if each of the recipe's stages has its own.
        validation: positions whose loss is measured after each superbatch.
        start_from: a checkpoint, ours or bullet's, or an exported network. A new run takes the
            weights and moments of each tensor in it that has the right name and shape.
        resume: go on from the newest whole checkpoint in `out`, if there is one.
        overwrite: replace an earlier run of this name, once this one has a whole checkpoint.
        bullet_state: put bullet's `optimiser_state` in each checkpoint as well.
        quiet: print nothing.
        comm: an mpi4py communicator whose ranks share each batch. Rank 0 prints and saves.
        deterministic: on a GPU, add in a fixed order, so that every run gives the same bits and
            resuming is exact. By default it is off, or as the run that is resumed had it.
    """
    check_flags("train", resume=resume, overwrite=overwrite, bullet_state=bullet_state, quiet=quiet)
    check_flags("train", deterministic=deterministic)
    if resume and overwrite:
        raise ChessError("resume and overwrite contradict each other; choose one")
    recipe = recipe or Recipe()
    folder = RunFolder(Path(out), network.name, recipe.keep_last, bullet_state)
    build = partial(Model, network, device=device, threads=threads, comm=comm)
    run = _Run(network, recipe, Timetable(recipe, data), build, folder, quiet, deterministic)
    ranks, folder.description = run.ranks, _description(network, recipe)
    if validation is not None:
        run.hold_out(dataset_of(validation, recipe))
    with ExitStack() as claim, run.display:
        ranks.on_first(claim.enter_context, folder.claimed())
        if (earlier := ranks.on_first(folder.places)) and not (resume or overwrite):
            raise OutputExistsError(
                f"{folder.checkpoint(earlier[0])} is from an earlier run; continue it with "
                "--resume, replace it with --overwrite, or choose another folder with --out"
            )
        newest = ranks.on_first(folder.newest) if resume else None
        if newest and ranks.on_first(run.was_to_replace, newest.facts):
            run.display.say(f"{newest.path} is from the run that this one is to replace")
            newest, overwrite = None, True
        if newest:
            run.restore(newest)
        elif start_from is not None:
            ranks.on_first(run.start_from, Path(start_from))
        elif resume:
            run.display.say(f"{out} has no checkpoint of {network.name}; starting afresh")
        last = run.finish(replacing=overwrite)
    return TrainingResult(last, run.log, run.model)


def _description(network: Network, recipe: Recipe) -> Description | None:
    try:
        return traced(network, engines_scale(recipe.eval_scale)).description
    except Exception as error:  # it runs the user's transforms on other numbers than weights
        _warn(f"the exports will have no description beside them: {error!r}")
        return None


class _Run:
    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        timetable: Timetable,
        build: Callable[..., Model],
        folder: RunFolder,
        quiet: bool,
        deterministic: bool | None,
    ) -> None:
        self.network, self.recipe, self.timetable = network, recipe, timetable
        self.build, self.folder, self.deterministic = build, folder, deterministic
        self.cautions: list[Callable[[], None]] = []
        for stage in reversed(timetable.stages):  # a mistake in any of them should show now
            with timetable.naming_stage(stage.number):
                self._rehearse(stage)
        self.ranks = self.model.trainer.ranks
        self.display = Display(timetable, quiet or self.ranks.rank > 0)
        shapes = self.model.graph.weight_shapes
        self.settings = describe_run(network, recipe, timetable) | {"validation": "None"}
        self.settings |= {f"shape of {name}": str(shape) for name, shape in shapes.items()}
        self.held_out: HeldOut | None = None
        self.steps, self.loss_sum, self.average = 0, 0.0, Average(recipe)
        self.log: list[LogRow] = []
        self.positions: list[dict[str, Any]] = []  # in the data, for each stage that has begun
        self.saved: Path | None = None
        self.choices: str | None = None  # those of the checkpoint that the model was loaded from

    def _rehearse(self, stage: PlannedStage) -> None:
        self._enter(stage)
        stage.board = self.model.board
        stage.data = checked_for_results(stage.data, self.network, stage)
        self.cautions.insert(0, caution(self.network, stage, self.model))
        if stage.number > 1 or stage.needs_details:
            with Stream(stage.data, 1, buffer_size=0, details=stage.needs_details) as stream:
                stage.board.inputs(stream.next_positions())

    def _enter(self, stage: PlannedStage) -> None:
        """Make a new model. The old one goes first, so that the two never share the memory."""
        if vars(self).pop("model", None):
            gc.collect()
        self.stage = stage
        self.model = self.build(stage.recipe, deterministic=bool(self.deterministic))

    def hold_out(self, data: Dataset) -> None:
        size, stages = self.recipe.validation_size, self.timetable.stages
        self.held_out = HeldOut(data, size, self.network, stages)
        self.settings["validation"] = str(self.held_out)

    def was_to_replace(self, earlier: Checkpoint) -> bool:
        """Whether this is a run that stopped before it could take the place of `earlier`'s."""
        if (successor := self.folder.successor()) is None:
            return False
        with self.stage.stream() as stream:
            own = identity(self.settings, stream.position)
        before = identity(earlier.settings, [*earlier.stage_positions, earlier.position][0])
        successor, before = (
            with_later_defaults(x, own, self.timetable) for x in (successor, before)
        )
        if own in (successor, before):
            return own == successor
        extends_successor = not changes(successor, own)
        if extends_successor and not changes(before, own):
            raise ChessError(
                "these settings extend both the run that has checkpoints and one that was to "
                f"replace it; delete {self.folder.note} to resume the first, or use --overwrite"
            )
        return extends_successor

    def start_from(self, path: Path) -> None:
        taken = transfer.start_from(path, self.model, self.network)
        (self.display.say if taken.whole else _warn)(taken.message)

    def restore(self, stored: StoredCheckpoint) -> None:
        facts, stages = stored.facts, self.timetable.stages
        self.positions = [*facts.stage_positions, facts.position]
        before = with_later_defaults(facts.settings, self.settings, self.timetable)
        refuse_changes(stored.path, before, self.settings, begun=len(self.positions))
        for stage, position in zip(stages, self.positions, strict=False):
            with self.timetable.naming_stage(stage.number):
                stage.stream(position).close()  # which refuses other data or filters
        if inherits := self.deterministic is None and facts.deterministic:
            self.deterministic = True
        if inherits or len(self.positions) > 1:
            self._enter(stages[len(self.positions) - 1])
        self._load(stored, with_state=True)
        self.average.weights = self.ranks.on_first(read_all, stored.average)
        self.steps, self.loss_sum, self.log = facts.steps, facts.loss_sum, facts.log
        self.saved = stored.path

    def _load(self, stored: StoredCheckpoint, with_state: bool) -> None:
        state, steps = (stored.state, stored.facts.optimiser_steps) if with_state else ({}, 0)

        def read(tensors: transfer.Tensors) -> transfer.Tensors:
            return self.ranks.on_first(read_all, tensors)  # the others may not see the folder

        transfer.fill(self.model, stored.weights, state, steps, read)
        self.choices = stored.facts.choices

    def finish(self, replacing: bool) -> Path:
        with self.stage.stream(self.positions.pop() if self.positions else None) as stream:
            self.ranks.require_same(self.settings | stream.position["settings"])
            if replacing:
                own = identity(self.settings, stream.position)
                self.ranks.on_first(self.folder.begin_replacing, own)
            else:
                self.ranks.on_first(self.folder.stop_replacing, self.log)
            if self.steps == self.timetable.steps:
                self.display.say(f"{self.saved} has finished already; there is nothing to do")
            else:
                self.ranks.on_first(self._announce)
            self._train(stream)
        while self.steps < self.timetable.steps:
            self.positions.append(stream.position)
            del stream
            with self._next_stage() as stream:
                self.ranks.require_same(stream.position["settings"])
                self._train(stream)
        self.ranks.on_first(self.folder.tidy, (self.timetable.last, 0))
        return self.folder.checkpoint((self.timetable.last, 0))

    def _next_stage(self) -> Stream:
        """Go on from the checkpoint that ended this stage, just as a resumed run does."""
        assert self.saved
        old, stage = self.stage.recipe.optimiser, self.timetable.stages[self.stage.number]
        stored = self.ranks.on_first(open_checkpoint, self.saved)
        self._enter(stage)
        self._load(stored, with_state=type(stage.recipe.optimiser) is type(old))
        with stage.stream() as stream:
            order = stream.position["settings"]
        alike = (position for position in reversed(self.positions) if position["settings"] == order)
        return stage.stream(next(alike, None))

    def _announce(self) -> None:
        self.display.run(self.network.name, self.model)
        if self.saved:
            self.display.say(f"resuming from {self.saved}")
        for give in self.cautions[self.stage.number - 1 :]:
            give()
        if (first := self.recipe.average_from or 0) > self.timetable.last:
            _warn(f"average_from is {first}, after the last superbatch, so nothing is averaged")
        if self.recipe.tune and self.model.graph.device == "reference":
            _warn("tune has no effect on reference, which has no schedule")

    def _train(self, stream: Stream) -> None:
        """The rest of this stage."""
        stage, first, saved = self.stage, self.steps, self.steps
        if first == stage.end:
            return
        self.display.stage(stage, self.model)
        if self.held_out:
            self.held_out.check_slots(self.model, stage.at(first))
        self._await_batch(stream)  # with nothing to save yet, Ctrl-C need not be put off
        self.display.filled()
        self._settle_choices(opening := stream.next_positions())
        with interruptions() as interrupted:
            while self.steps < stage.end:
                with self._saving_if_refused(stream, unsaved=self.steps > saved):
                    self._step(opening if self.steps == first else stream.next_positions())
                if self.steps == first + 1:  # compiling is over
                    self.display.start_clock(self.steps, stream.waited)
                done, batch = stage.place(self.steps)
                if batch:
                    self.display.batch(self.steps, stream.waited, self.loss_sum / batch)
                else:
                    self._end_superbatch(stream)
                if self.steps < stage.end:
                    self._await_batch(stream, interrupted.is_set)
                due = not batch and (done % self.recipe.save_every == 0 or self.steps == stage.end)
                if due:
                    self._save(stream)
                    saved = self.steps
                    if self.recipe.after_save and self.saved:
                        self.ranks.on_first(_call, self.recipe.after_save, self.saved)
                asked = self.ranks.total(interrupted.is_set())  # a signal may reach only one rank
                if asked and self.steps < self.timetable.steps:
                    if not due:
                        self._save(stream)
                    self.display.say("interrupted; the same command with --resume goes on")
                    raise KeyboardInterrupt
                if not batch:
                    self.display.start_clock(self.steps, stream.waited)
        self.display.say(str(stream.counts))

    @contextmanager
    def _saving_if_refused(self, stream: Stream, unsaved: bool) -> Iterator[None]:
        """Around a step: if its batch cannot be read or used, save the run as it stood before."""
        place, steps = stream._place, self.model.trainer.steps
        try:
            yield
        except Exception as error:
            # Any other error of ours, such as a device's, may have come halfway through an update.
            of_input = isinstance(error, ChessError | IndexRangeError)
            is_whole = of_input or not isinstance(error, TensorweldError)
            is_whole &= self.model.trainer.steps == steps
            # Rank 0 does not wait for the others, which may not have met the error. A run that
            # fails is not worth an earlier one, which its first checkpoint would replace.
            if unsaved and is_whole and not (self.ranks.rank or self.folder.note.exists()):
                stream._place = place
                way = (
                    "--resume --skip-bad goes on past the fault"
                    if isinstance(error, DataError)
                    else "--resume goes on once the cause is mended, as with more --slots"
                )
                self.display.say(
                    f"the training so far is in {self._write(stream)}; {way}, "
                    "and --start-from takes it to other data"
                )
            raise

    def _settle_choices(self, records: Positions) -> None:
        values = self.stage.at(self.steps)
        settle_choices(
            self.model.trainer,
            self.choices,
            mid_stage=self.steps > self.stage.start,
            tune=self.recipe.tune,
            batch=lambda: self.model.batch(records, values["wdl"], values),
            say=self.display.say,
        )

    def _await_batch(self, stream: Stream, give_up: Callable[[], bool] = lambda: False) -> None:
        before = stream.waited
        while not give_up() and not stream._wait():
            if size := self.stage.recipe.buffer_size:
                self.display.filling(stream._loader.filled, size, stream.waited - before)

    def _step(self, records: Positions) -> None:
        values = self.stage.at(self.steps)
        check_wdl(self.stage.data, values["wdl"])
        share = self.model.batch(records[self.ranks.share(len(records))], values["wdl"], values)
        with self.model.board.naming_positions(share):
            loss = self.model.trainer.step_share(share, values["lr"], len(records))
        self.steps += 1
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is not finite ({loss})")
        self.loss_sum += loss

    def _end_superbatch(self, stream: Stream) -> None:
        stage, pace = self.stage, self.display.pace(self.steps, stream.waited)
        (number, _), values = stage.place(self.steps), stage.at(self.steps - 1)
        self.average.add(self.model.graph, number)
        loss, self.loss_sum = self.loss_sum / stage.batches, 0.0
        facts = number, stage.positions(self.steps), values["lr"], values["wdl"], loss
        self.log.append(row := LogRow(*facts, self._validate(values)))
        self.ranks.on_first(self.folder.write_log, self.log)
        self.display.superbatch(row, pace)
        if callback := self.recipe.after_superbatch:
            try:
                self.ranks.on_first(_call, callback, Superbatch(row, stage.number, self.model))
            except Exception:
                self._save(stream)  # a mistake in a callback should not cost the training
                raise

    def _validate(self, values: Mapping[str, float]) -> float | None:
        """The held-out loss of the weights that would be exported."""
        if self.held_out is None:
            return None
        with self.average.in_place_of_weights(self.model.graph):
            return self.held_out.loss(self.model, self.stage.recipe.batch_size, values)

    def _save(self, stream: Stream) -> None:
        self.saved = self.ranks.on_first(self._write, stream)

    def _write(self, stream: Stream) -> Path:
        weights, trainer = self.model.graph.get_weights(copy=False), self.model.trainer
        state, place = trainer.get_state(copy=False), self.stage.place(self.steps)
        for noun, arrays in {"value": weights, **state}.items():
            for name, array in arrays.items():
                if not all(np.isfinite(piece).all() for piece in pieces(array)):
                    raise self._diverged(f"some of the {noun} of {name} is not finite")
        path, export, average = self.folder.checkpoint(place), None, self.average.weights or None
        with self.display.saving(path) as progress:
            try:
                export = quantise(average or weights, self.network.save_list)
            except QuantisationError as error:
                _warn(f"{error}; {path} has the float weights, but no quantised.bin")
            facts = trainer.steps, self.steps, self.loss_sum, self.log, self.settings
            rest = stream.position, self.positions, average, trainer.get_choices()
            whole = Checkpoint(weights, state, *facts, *rest, bool(self.deterministic))
            self.folder.save(place, whole, export, progress)
        return path

    def _diverged(self, symptom: str) -> DivergedError:
        done, batch = self.stage.place(self.steps - 1)
        kept = f"the last good checkpoint is {self.saved}" if self.saved else "nothing was saved"
        return DivergedError(
            f"training stopped: {symptom} at batch {batch + 1} of superbatch "
            f"{done + 1}; {kept}. Try a lower learning rate"
        )


def _call(callback: Callable[[Any], object], argument: object) -> None:
    """Drops the result, which other ranks would otherwise be sent."""
    callback(argument)


def _warn(message: str) -> None:
    warnings.warn(message, TrainingWarning, stacklevel=2)
