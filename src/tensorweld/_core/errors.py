"""The exceptions that tensorweld raises. Each is also the built-in that a caller would expect."""


class TensorweldError(Exception):
    """The base of every error that tensorweld raises on purpose."""


class ShapeError(TensorweldError, ValueError):
    """Shapes do not fit together, or an axis does not exist."""


class DTypeError(TensorweldError, TypeError):
    """An operation or an input was given a dtype that it does not take."""


class IndexRangeError(TensorweldError, IndexError):
    """An index lies outside the axis that it selects from."""


class ExtentError(ShapeError, IndexRangeError):
    """An axis or a position lies outside a shape. Callers may take that for either error."""


class GraphError(TensorweldError, ValueError):
    """A graph is ill-formed: a name is taken, a tensor belongs elsewhere, and the like."""


class InputError(TensorweldError, ValueError):
    """A named input or weight is missing, unknown or unusable."""


class DeviceError(TensorweldError, ValueError):
    """A device is absent, or one operation mixes two devices."""


class TraceError(TensorweldError, TypeError):
    """Python asked for a value or a size that is only known once the compiled code runs."""


class RewriteError(TensorweldError, ValueError):
    """A rewrite rule is ill-formed, changed a type or a value, or never lets the graph settle."""
