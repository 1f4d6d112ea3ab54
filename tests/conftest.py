import os
import signal

import pytest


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
