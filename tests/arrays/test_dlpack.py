"""DLPack, held to its header and to the array API standard."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorweld as tw

X = np.arange(6, dtype=np.float32).reshape(2, 3)
READ_ONLY, COPIED = 1, 2


def flags(capsule):
    """They follow a version, a context and a deleter in `DLManagedTensorVersioned`."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 24).value


@pytest.mark.parametrize(("copy", "expected"), [(True, COPIED), (None, COPIED), (False, READ_ONLY)])
def test_a_capsule_says_whose_memory_it_holds(copy, expected):
    x = tw.asarray(X)
    assert flags(x.__dlpack__(max_version=(1, 0), copy=copy)) == expected
    array = np.from_dlpack(x, device="cpu", copy=copy)
    assert_array_equal(array, X)
    assert np.shares_memory(array, np.asarray(x, copy=False)) == (copy is False)


def test_export_to_another_device_is_refused():
    with pytest.raises(BufferError, match="CPU only"):
        tw.asarray(X).__dlpack__(dl_device=(2, 0))


class OnGpu:
    """Like CuPy's arrays, it leaves its device only when DLPack asks it to."""

    def __array__(self, *_, **__):
        pytest.fail("DLPack comes first")

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, dl_device=None, **options):
        assert dl_device == (1, 0)
        return X.__dlpack__(**options)


class Old:
    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        return X.__dlpack__()


@pytest.mark.parametrize("producer", [OnGpu(), Old()])
@pytest.mark.parametrize("convert", [tw.from_dlpack, tw.asarray, tw.jit(tw.positive)])
def test_producers_are_asked_as_the_standard_says(convert, producer):
    assert_array_equal(np.asarray(convert(producer)), X, strict=True)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_torch_parameters_come_in(name):
    torch = pytest.importorskip("torch")
    x = tw.from_dlpack(torch.nn.Parameter(torch.tensor(X, dtype=getattr(torch, name))).T)
    assert (str(x.dtype), x.tolist()) == (name, X.T.tolist())


def test_a_lazily_negated_torch_view_keeps_its_sign():
    torch = pytest.importorskip("torch")
    view = torch.tensor([1 + 2j]).conj().imag
    assert view.is_neg() and tw.from_dlpack(view).tolist() == [-2]


def test_bfloat16_comes_in_from_jax():
    jnp = pytest.importorskip("jax.numpy")
    x = tw.from_dlpack(jnp.asarray(X, jnp.bfloat16))
    assert (x.dtype, x.tolist()) == (tw.bfloat16, X.tolist())
