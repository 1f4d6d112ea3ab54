"""What to use in place of the names of NumPy, JAX and torch that tensorweld lacks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn


def _table(rows: dict[str, str]) -> dict[str, str]:
    """Each key lists names. In the advice, `{}` stands for the one that was asked for."""
    return {name: advice.format(name) for names, advice in rows.items() for name in names.split()}


_DERIVATIVES = "tw.grad or tw.value_and_grad on a function"
_DRAWS = {
    "rand rand_like random_sample": "tw.random.uniform(key, shape)",
    "randn randn_like standard_normal": "tw.random.normal(key, shape)",
    "randperm shuffle": "tw.random.permutation(key, x)",
    "multinomial": "tw.random.categorical(key, logits)",
    "seed manual_seed default_rng RandomState Generator PRNGKey": "tw.random.key(seed)",
}
_FUNCTIONS_AND_METHODS = {
    "cumsum": "tw.cumulative_sum",
    "cumprod": "tw.cumulative_prod",
    "dot mm bmm inner": "tw.matmul, tw.vecdot or tw.tensordot",
    "unique": "tw.unique_values or tw.unique_counts",
    "unsqueeze": "tw.expand_dims",
    "permute": "tw.permute_dims",
    "clamp": "tw.clip",
    "chunk array_split hsplit vsplit": "tw.split",
    "unbind": "tw.unstack",
    "topk": "tw.top_k",
    "diagonal": "tw.diag or tw.linalg.diagonal",
    "norm": "tw.linalg.vector_norm or tw.linalg.matrix_norm",
    "trace outer cross inv solve det svd qr cholesky eigh pinv": "tw.linalg.{}",
    "index_select": "tw.take",
    "index_add segment_sum": "tw.scatter_add",
    "scatter index_put put": "x.at[i].set(values)",
    "masked_fill masked_fill_": "tw.where(mask, value, x)",
    "repeat_interleave": "tw.repeat",
    "narrow dynamic_slice_in_dim": "x[i : i + n] or tw.dynamic_slice",
    "amax": "tw.max",
    "amin": "tw.min",
    "numel": "x.size",
    "clone": "x.copy()",
    "detach no_grad": "tw.stop_gradient",
    "softmax log_softmax sigmoid relu": "tw.nn.{}",
}

HINTS = {
    "tensorweld": _table(
        {
            **_DRAWS,
            **_FUNCTIONS_AND_METHODS,
            "array tensor as_tensor from_numpy ascontiguousarray": "tw.asarray",
            "ndarray Array": "tw.Tensor",
            "cat concatenate append hstack vstack column_stack": "tw.concat or tw.stack",
            "power": "tw.pow",
            "absolute fabs": "tw.abs",
            "mod": "tw.remainder",
            "mul": "tw.multiply",
            "sub": "tw.subtract",
            "div true_divide": "tw.divide",
            "invert bitwise_not": "tw.bitwise_invert",
            "left_shift right_shift": "tw.bitwise_{}",
            "rint around": "tw.round",
            "average": "tw.mean",
            "identity": "tw.eye",
            "argwhere flatnonzero": "tw.nonzero",
            "array_equal": "tw.all(a == b)",
            "ravel flatten copy": "x.{}()",
            "swapaxes": "x.swapaxes(first, second)",
            "shape ndim size dtype": "x.{}",
            "bool_": "tw.bool",
            "float": "tw.float32 or tw.float64",
            "int long": "tw.int32 or tw.int64",
            "half": "tw.float16",
            "double": "tw.float64",
            "numpy": "tensorweld itself, as in tw.sum",
            "lax": "tensorweld itself, as in tw.scan, tw.cond and tw.dynamic_slice",
            "tree_util": "tw.tree",
            "tree_map": "tw.tree.map",
            "tree_leaves": "tw.tree.leaves",
            "compile": "tw.jit",
            "autograd": _DERIVATIVES,
            "jacobian": "tw.jacrev or tw.jacfwd",
            "remat": "tw.checkpoint",
            "block_until_ready": "tw.eval",
            "device_put": "tw.to_device",
            "device_get": "np.asarray(x)",
            "cuda device": "tw.devices() and tw.to_device",
            "one_hot save load": "tw.nn.{}",
            "randint": "tw.random.randint(key, shape, low, high)",
        }
    )
    | {
        f"arc{name}": f"tw.a{name}"
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "tensorweld.nn": _table(
        {
            "functional": "tw.nn itself, as in tw.nn.relu",
            "Dense": "tw.nn.Linear",
            "Embed": "tw.nn.Embedding",
            "Conv": "tw.nn.Conv1d or tw.nn.Conv2d",
            "BatchNorm1d BatchNorm2d BatchNorm3d batch_norm": "tw.nn.BatchNorm",
            "MultiheadAttention MultiHeadDotProductAttention": "tw.nn.MultiHeadAttention",
            "scaled_dot_product_attention dot_product_attention": "tw.nn.attention",
            "Parameter": "a tensor as an attribute of a tw.nn.Module",
            "ModuleList ModuleDict ParameterList": "a list or a dict in a tw.nn.Module",
            "CrossEntropyLoss cross_entropy NLLLoss nll_loss": "tw.nn.softmax_cross_entropy",
            "BCEWithLogitsLoss binary_cross_entropy_with_logits": "tw.nn.sigmoid_cross_entropy",
            "MSELoss mse_loss": "tw.nn.squared_error",
            "L1Loss l1_loss": "tw.nn.absolute_error",
            "HuberLoss SmoothL1Loss smooth_l1_loss": "tw.nn.huber_loss",
            "LeakyReLU": "tw.nn.leaky_relu",
            "LogSoftmax": "tw.nn.log_softmax",
            "swish": "tw.nn.silu",
            "Tanh": "tw.tanh",
            "interpolate Upsample": "tw.nn.upsample1d or tw.nn.upsample2d",
            "initializers": "tw.init",
            "init tanh logsumexp pad": "tw.{}",
        }
    )
    | {
        name: f"tw.nn.{name.lower()}"
        for name in ("ReLU", "GELU", "SiLU", "ELU", "Sigmoid", "Softmax", "Softplus", "Flatten")
    },
    "tensorweld.random": _table(
        {
            **_DRAWS,
            "random": "tw.random.uniform(key, shape)",
            "integers": "tw.random.randint(key, shape, low, high)",
        }
    ),
    "Tensor": _table(
        {
            **_FUNCTIONS_AND_METHODS,
            "view": "x.reshape(shape), or tw.bitcast for another dtype",
            "view_as reshape_as": "x.reshape(other.shape)",
            "expand expand_as": "tw.broadcast_to",
            "repeat": "tw.repeat for NumPy's meaning, or tw.tile for torch's",
            "gather": "tw.take_along_axis",
            "numpy": "np.asarray(x)",
            "backward grad requires_grad requires_grad_": _DERIVATIVES,
            "block_until_ready": "tw.eval(x)",
            "dim": "x.ndim",
            "t": "x.T",
            "contiguous": "the tensor itself: the compiler chooses layouts",
            "to": "x.astype(dtype) or x.to_device(device)",
            "cpu cuda": 'x.to_device("{}")',
            "type type_as": "x.astype(dtype)",
            "float": "x.astype(tw.float32)",
            "double": "x.astype(tw.float64)",
            "half": "x.astype(tw.float16)",
            "int": "x.astype(tw.int32)",
            "long": "x.astype(tw.int64)",
            "bool bfloat16": "x.astype(tw.{})",
            "fill fill_ zero_ copy_": "x[...] = value",
            "abs exp log sqrt rsqrt square pow tanh sin cos round isnan": "tw.{}",
            "sort argsort nonzero take split flip roll tril triu matmul median logsumexp": "tw.{}",
        }
    ),
}


def missing(module: str, name: str, present: Iterable[str]) -> AttributeError:
    """The error for a name that a module lacks, with advice or with names that are like it."""
    message = f"module {module!r} has no attribute {name!r}"
    if advice := HINTS[module].get(name):
        message += f"; use {advice}"
    elif not name.startswith("_"):  # tools probe for those, and should not wait for a search
        import difflib

        prefix = module.replace("tensorweld", "tw")
        known = {other.lower(): use for other, use in HINTS[module].items()}
        # Of a class and a function with the same letters, the one that begins alike stays.
        ranked = sorted(present, key=lambda other: other[0] == name[:1])
        known |= {other.lower(): f"{prefix}.{other}" for other in ranked}
        if near := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8):
            message += f"; did you mean {known[near[0]]}?"
    return AttributeError(message, name=name)  # with a name, Python adds no guess of its own


class _Absent:
    """An attribute that only raises."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self.__doc__ = name, f"use {advice}"

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        message = f"'Tensor' object has no attribute {self._name!r}; {self.__doc__}"
        raise AttributeError(message, name=self._name)


class AbsentMethods:
    """The methods of other libraries' arrays, each of which raises an error with advice.

    A `__getattr__` would slow down every attribute. Python's tracebacks point out misspellings.
    """

    def __dir__(self) -> list[str]:
        return [n for n in super().__dir__() if n not in HINTS["Tensor"] or hasattr(self, n)]


for _name, _advice in HINTS["Tensor"].items():
    setattr(AbsentMethods, _name, _Absent(_name, _advice))
