import gc
import os
import re
import signal
from collections import Counter

import pytest
from gpu import machines

from tensorweld.chess import load_sample


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow repeats of tests")


def pytest_configure(config):
    machines.THOROUGH = config.option.thorough


def pytest_collection_modifyitems(config, items):
    """Of a test that is marked `thorough`, an ordinary run keeps only the cases that it names."""
    seen = Counter()

    def is_usual(item):
        if config.option.thorough or not (mark := item.get_closest_marker("thorough")):
            return True
        test, _, case = item.nodeid.partition("[")
        seen[test] += 1
        if "every" in mark.kwargs and (seen[test] - 1) % mark.kwargs["every"] == 0:
            return True
        return "but" in mark.kwargs and bool(re.search(mark.kwargs["but"], case.rstrip("]")))

    usual = {item: is_usual(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not usual[item]])
    items[:] = [item for item in items if usual[item]]
    # The longest test would come near the end, and leave the other workers idle.
    items.sort(key=lambda item: item.name != "test_torchs_samples")


def pytest_collection_finish():
    """The collector would walk all that torch, JAX and transformers have imported, many times."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def sample():
    """Decoding it takes longer than most tests do. Copy what is to be changed."""
    return load_sample()


@pytest.fixture(scope="session")
def any_device(request):
    """For a test that is not about generated code, and would spend most of its time compiling."""
    return "cpu" if request.config.option.thorough else "reference"


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell starts its background jobs with the signal ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _own_code_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless TENSORWELD_CACHE_DIR names one to use."""
    with pytest.MonkeyPatch.context() as patch:
        if "TENSORWELD_CACHE_DIR" not in os.environ:
            patch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path_factory.mktemp("code")))
        yield
