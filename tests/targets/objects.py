"""Object files for other processors."""

from functools import cache

from targets.programs import PROCESSORS

from tensorweld._backends.cpu import native, pool


@cache
def source(make_case, name):
    """With None for `make_case`, the thread pool's."""
    return make_case().assembly(PROCESSORS[name]) if make_case else pool.source(PROCESSORS[name])


@cache
def object_code(make_case, name):
    return bytes(native.machine_code(source(make_case, name), PROCESSORS[name]))
