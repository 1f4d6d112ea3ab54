"""No public flag takes text as true. The flags are found from the signatures."""

import inspect

import numpy as np
import pytest
from test_public_api import public

import tensorweld as tw
from tensorweld import models, nn

X = np.ones((1, 2, 2), np.float32)
# The flags of the first two only say what is shown, and schedules have a check of their own.
SKIPPED = ("tw.Plan", "tw.Kernel", "tw.chess.schedules")
MADE_BY_US = ("tw.Tensor", "tw.rewrite.Rule")


def graph():
    b = tw.GraphBuilder()
    return b.build(b.weights("w", ()))


OWNERS = {
    "Tensor": lambda: tw.asarray(X),
    "GraphBuilder": tw.GraphBuilder,
    "Graph": graph,
    "LanguageModel": lambda: object.__new__(models.LanguageModel),
    "Transcriber": lambda: object.__new__(models.Transcriber),
    "Trainer": lambda: tw.Trainer(graph()),
}
# The required arguments by name. Any other is X.
ARGUMENTS = {"fun": tw.sum, "name": "a", "inputs": 1, "outputs": 1, "primals": (X,)}
ARGUMENTS |= {"tangents": (X,), "dtype": tw.float32, "x": tw.asarray(X)}


def flags():
    for name, thing in public():
        ours = getattr(thing, "__module__", "").startswith("tensorweld")
        if name.startswith(SKIPPED) or name in MADE_BY_US or not ours:
            continue
        if callable(thing) and not (inspect.isclass(thing) and issubclass(thing, Exception)):
            for flag, parameter in inspect.signature(thing).parameters.items():
                if parameter.annotation in ("bool", "bool | None") and flag != "tune":
                    yield pytest.param(name, thing, flag, id=f"{name}-{flag}")


@pytest.mark.parametrize(("name", "thing", "flag"), list(flags()))
def test_text_is_refused(name, thing, flag):
    given = ARGUMENTS | {"self": OWNERS.get(name.split(".")[-2], nn.Module)()}
    required = [x for x in inspect.signature(thing).parameters.values() if x.default is x.empty]
    args = [given.get(x.name, X) for x in required if x.kind <= x.POSITIONAL_OR_KEYWORD]
    keywords = {x.name: given.get(x.name, X) for x in required if x.kind == x.KEYWORD_ONLY}
    with pytest.raises(tw.InputError, match=f"{flag} must be True or False, not the text 'no'"):
        thing(*args, **keywords | {flag: "no"})


def test_flags_in_calls_of_layers_and_in_settings_for_one_weight():
    with pytest.raises(tw.InputError, match="causal"):
        nn.MultiHeadAttention(2, 1)(X, causal="no")
    with pytest.raises(tw.InputError, match="sparse"):
        tw.optim.AdamW(per_tensor={"w": {"sparse": "false"}})


@pytest.mark.parametrize(("flag", "rank"), [(1, 3), (np.True_, 3), (0, 0), (None, 0)])
def test_numbers_and_none_serve_as_flags(flag, rank):
    assert tw.sum(X, keepdims=flag).ndim == rank


def test_gelu_takes_torchs_spellings():
    torch = pytest.importorskip("torch")
    x = np.linspace(-3, 3, 13)
    for ours, theirs in [("none", "none"), (False, "none"), ("tanh", "tanh"), (True, "tanh")]:
        expected = torch.nn.functional.gelu(torch.tensor(x), approximate=theirs)
        np.testing.assert_allclose(nn.gelu(x, ours), expected, rtol=1e-10)
    with pytest.raises(tw.InputError, match="'none', 'tanh'"):
        nn.gelu(x, "exact")
