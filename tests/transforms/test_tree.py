from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field

import pytest

from tensorweld import InputError, tree

Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Layer:
    weight: object
    gain: object = field(default=1, metadata={"static": True})


@dataclass
class Scaled:
    value: float

    def __post_init__(self):
        self.value *= 2
        self.derived = self.value + 1


class Box:
    def __init__(self, content, label):
        self.content, self.label = content, label


tree.register(
    Box,
    lambda box: ([box.content], box.label),
    lambda label, children: Box(children[0], label),
    lambda label: [label],
)


def test_round_trip_keeps_types_and_order():
    nested = {"z": [1, (2, None)], "a": Point(3, Layer(4, "g")), 0: OrderedDict(k=5), "e": {}}
    nested["d"] = defaultdict(list, q=6)
    leaves, structure = tree.flatten(nested)
    assert leaves == [1, 2, 3, 4, 5, 6]
    assert repr(tree.unflatten(structure, leaves)) == repr(nested)
    assert tree.paths(nested)[:4] == [("z", 0), ("z", 1, 0), ("a", "x"), ("a", "y", "weight")]


def test_map_matches_dicts_by_key():
    assert tree.map(lambda a, b: a - b, {"a": 5, "b": 7}, {"b": 1, "a": 2}) == {"a": 3, "b": 6}


@pytest.mark.parametrize("other", [{"a": [1]}, {"b": [1, 2]}, {"a": (1, 2)}, {"a": 1}, None])
def test_map_refuses_another_structure(other):
    with pytest.raises(InputError, match="the trees differ; expected"):
        tree.map(max, {"a": [1, 2]}, other)


def test_unflatten_counts_the_leaves():
    with pytest.raises(InputError, match=r"\[\*, \*\]\) has 2 leaves, not 3"):
        tree.unflatten(tree.structure([1, 2]), [1, 2, 3])


def test_static_fields_are_compared_exactly():
    gains = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,)]
    assert len({tree.structure(Layer(0, gain)) for gain in gains * 2}) == len(gains)


def test_a_dataclass_is_rebuilt_without_running_its_initialiser():
    copy = tree.map(lambda x: x, Scaled(1.0))
    assert (copy.value, copy.derived) == (2.0, 3.0)


def test_registered_class():
    box = tree.map(lambda x: x + 1, Box((1, 2), "lid"))
    assert (box.content, box.label) == ((2, 3), "lid")
    assert tree.paths(box) == [("lid", 0), ("lid", 1)]


def test_is_leaf_keeps_a_container_whole():
    assert tree.leaves([(1, 2), 3], is_leaf=lambda x: isinstance(x, tuple)) == [(1, 2), 3]
