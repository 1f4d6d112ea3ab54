"""Run, differentiate and export ONNX models. This needs the extra `onnx`."""

from tensorweld._errors import MissingPackageError

try:
    from tensorweld._frontends.onnx.errors import ModelError
    from tensorweld._frontends.onnx.model import Model, load
except ModuleNotFoundError as error:
    raise MissingPackageError(
        f"ONNX models need the package {error.name}: install tensorweld with the extra [onnx]"
    ) from None

__all__ = ["Model", "ModelError", "load"]
