"""A schedule is a value: it can be printed, stored and given back, and like stages share theirs."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cpu.test_schedules import batch, network

import tensorweld as tw
from tensorweld._backends.cpu import kernels
from tensorweld._core.index import Var
from tensorweld._schedule import apply
from tensorweld._schedule.policy.cpu import model
from tensorweld._stages.canonical import form, signature
from tensorweld._stages.expression import Buffer, Load, Lookup, number, reduce
from tensorweld._stages.expression import apply as applied
from tensorweld._stages.stage import Stage, Store


def trainer(width=40, **options):
    return tw.Trainer(network(width, **{"threads": 2} | options))


def edited(choices, kind, **settings):
    whole = json.loads(choices)
    for name, choice in whole["choices"].values():
        if name == kind:
            choice.update(settings)
    return json.dumps(whole)


def test_stored_choices_need_no_policy_and_give_the_same_bits(monkeypatch, tmp_path):
    first = trainer()
    choices, losses = first.get_choices(), [first.step(batch(300)) for _ in range(3)]
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(model, "_DECIDERS", {})
    second = trainer()
    assert second.set_choices(json.dumps(json.loads(choices) | {"searched": True}))
    assert [second.step(batch(300)) for _ in range(3)] == losses


def test_choices_are_the_same_in_another_process():
    script = "from cpu.test_choices import trainer; print(trainer().get_choices())"
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "TENSORWELD_CACHE_DIR": os.devnull}
    theirs = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert theirs.strip() == trainer().get_choices()


def test_choices_that_no_longer_apply_are_refused_and_change_nothing():
    own = trainer()
    choices = own.get_choices()
    illegal = [
        edited(choices, "Tiles", rows=0),
        edited(choices, "Blocks", loops=[{"axis": 9}]),
        edited(choices, "Slots", ahead=[10**6]),
        json.dumps(json.loads(choices) | {"format": 2}),
    ]
    others = [trainer(threads=3).get_choices(), trainer(41).get_choices()]
    assert not any(map(own.set_choices, illegal + others))
    assert own.get_choices() == choices
    assert own.set_choices(choices)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format":1,"choices":{"a":["Tiles",{}]}}'])
def test_text_that_is_no_schedule_is_an_error(text):
    with pytest.raises(tw.InputError, match="not a schedule's choices"):
        trainer().set_choices(text)


def test_explain_shows_the_choices():
    text = str(trainer().plan())
    assert "choices for cpu, threads=2" in text and "from the cost model" in text
    assert all(f": {kind}(" in text for kind in ("Rows", "Sharing", "Tiles", "Slots", "Blocks"))


def test_like_layers_are_scheduled_and_generated_once(monkeypatch):
    def counts(layers):
        def loss(weights, x):
            for matrix in weights:
                x = tw.tanh(x @ matrix)
            return x.sum()

        asked, generated = [], []
        choose, generate = model._DECIDERS.copy(), kernels.generate_nest
        with monkeypatch.context() as patch:
            for kind, decide in choose.items():
                patch.setitem(model._DECIDERS, kind, lambda *x, f=decide: asked.append(1) or f(*x))
            patch.setattr(kernels, "generate_nest", lambda *x: generated.append(1) or generate(*x))
            kernels.code_of.cache_clear()
            weights = [np.ones((24, 24), np.float32)] * layers
            plan = tw.jit(tw.grad(loss), threads=2).plan(weights, np.ones((9, 24), np.float32))
            assert len(plan.kernels) >= 3 * layers - 1
        return len(asked), len(generated)

    assert counts(40) == counts(8)


def test_a_form_tells_apart_all_that_changes_code():
    i, r = Var("i0", 8), Var("r0", 4)

    def stage(name="add", step=4, size=32, combine="add", constant=1.0, ahead=0, same=False):
        x, y, out = (Buffer("any", tw.float32, (32,), "external") for _ in range(3))
        ids = Load(Buffer("any", tw.int32, (8,), "external"), i.index)
        pair = (
            Load(x, i.index * step + r.index),
            Load(x if same else y, Lookup(ids, size, False, ahead).index),
        )
        total = reduce(combine, [r], applied(name, tw.float32, *pair))
        value = applied("add", tw.float32, total, number(constant, tw.float32))
        return Stage("any", (i,), (Store(out, i.index, value),))

    changes = {"name": "multiply", "step": 3, "size": 31, "combine": "maximum"}
    changes |= {"constant": -1.0, "ahead": 2, "same": True}
    forms = {form(stage()), form(stage()), *(form(stage(**{k: v})) for k, v in changes.items())}
    assert len(forms) == 1 + len(changes)
    one, other = stage(), stage()
    assert signature([one, other]) == signature([other, one]) != signature([one, one])


def test_applying_holds_no_tuning_number():
    """A number of its own is a named limit, or a count of bytes or of the parts of a pair."""
    for path in Path(apply.__file__).parent.rglob("*.py"):
        bodies = [x for x in ast.parse(path.read_text()).body if not isinstance(x, ast.Assign)]
        constants = (x for body in bodies for x in ast.walk(body) if isinstance(x, ast.Constant))
        found = {x.value for x in constants if type(x.value) in (int, float)}
        assert found <= {0, 1, 2, 8}, path.name
