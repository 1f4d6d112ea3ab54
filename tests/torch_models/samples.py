"""torch's own sample inputs for its operations, with eager torch as the oracle.

python tests/torch_models/samples.py [DTYPE DEVICE COUNT [NAME ...]]

COUNT is the samples for each operation. Without arguments, it makes the tests' quick run, and with
`--thorough` alone a longer one.
"""

import gc
import random
import sys
import warnings
import zlib

import torch
from functorch.compile import aot_function, min_cut_rematerialization_partition, nop
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tensorweld as tw
from tensorweld._frontends.torch import bags
from tensorweld._frontends.torch.backend import Compiler
from tensorweld._frontends.torch.decompositions import decompositions
from tensorweld._frontends.torch.operators.table import _OPERATORS

# Their results are random, unset, or among equals not defined.
UNDEFINED = """bernoulli empty empty_like empty_permuted empty_strided new_empty new_empty_strided
nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
nn.functional.feature_alpha_dropout nn.functional.multi_head_attention_forward rand_like randn
randn_like resize_ resize_as_"""
# The quick run leaves out those that are left to torch, and those that it spells out in others.
LEFT_TO_TORCH = """_segment_reduce _upsample_bilinear2d_aa addbmm angle argwhere cauchy cdist
cdouble cfloat chalf cholesky cholesky_inverse cholesky_solve combinations complex corrcoef cov
digamma erfinv exponential geometric geqrf hash_tensor histc histogram histogramdd i0 igamma
igammac index_reduce kthvalue lgamma log_normal logdet lu lu_solve lu_unpack matrix_exp mode
multinomial mvlgamma nanmedian nn.functional.bilinear nn.functional.ctc_loss
nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
nn.functional.gaussian_nll_loss nn.functional.pdist nn.functional.rrelu nonzero_static normal
ormqr pca_lowrank pinverse polar polygamma qr randint_like sparse.mm sparse.sampled_addmm stft svd
svd_lowrank to_sparse triangular_solve unique unique_consecutive"""
SPELT_OUT = """H T __radd__ __rdiv__ __rmatmul__ __rmod__ __rmul__ __rpow__ atleast_1d atleast_2d
atleast_3d block_diag broadcast_tensors cartesian_prod column_stack conj conj_physical contiguous
cumulative_trapezoid diagflat dsplit dstack expand_as fliplr flipud float_power gradient hsplit
hstack inner isreal kron mH mT meshgrid movedim msort nn.functional.cosine_embedding_loss
nn.functional.cosine_similarity nn.functional.hinge_embedding_loss nn.functional.kl_div
nn.functional.l1_loss nn.functional.linear_cross_entropy nn.functional.local_response_norm
nn.functional.margin_ranking_loss nn.functional.max_pool1d nn.functional.max_unpool1d
nn.functional.max_unpool3d nn.functional.normalize nn.functional.pairwise_distance
nn.functional.poisson_nll_loss nn.functional.softmin nn.functional.softsign
nn.functional.tanhshrink nn.functional.triplet_margin_loss
nn.functional.triplet_margin_with_distance_loss nn.functional.upsample_bilinear
nn.functional.upsample_nearest outer positive ravel real reshape_as resolve_conj resolve_neg
sum_to_size tensordot tile trapezoid trapz true_divide unflatten view_as vsplit vstack"""
DYNAMIC = 16  # one sample in so many is traced with symbolic sizes, which is slow
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float32: 3e-4}


def title(op):
    return ".".join(filter(None, (op.name, op.variant_test_name)))


def operations(dtype):
    supported = (op for op in op_db if dtype in op.supported_dtypes("cpu"))
    undefined = UNDEFINED.split() + ["topk"] * (dtype not in (torch.float32, torch.float64))
    return [op for op in supported if op.name not in undefined]


def is_near(op):
    """Whether it is outside the families that are all left to torch, and slow to set up."""
    return not op.name.startswith(("fft.", "linalg.", "special.", "masked.", "jiterator", "signal"))


def outcome(function, tensors):
    """The results, and the gradients of a fixed random mixture of them."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    results = [y for y in pytree.tree_leaves(function(*tensors)) if torch.is_tensor(y)]
    generator = torch.Generator().manual_seed(0)
    moving = [y for y in results if y.requires_grad]
    if not moving:
        return results
    shares = [torch.rand(y.shape, generator=generator).to(y.dtype) for y in moving]
    sources = [x for x in tensors if x.requires_grad]
    return [*results, *torch.autograd.grad(moving, sources, shares, materialize_grads=True)]


def check(op, sample, device, dynamic, seen):
    """Whether it was compared. The operations that we compiled are added to `seen`."""
    leaves, layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if torch.is_tensor(x)]
    if any(x.layout != torch.strided for x in tensors):
        return False

    def called(function):
        def call(*given):
            rest = iter(given)
            filled = [next(rest) if torch.is_tensor(x) else x for x in leaves]
            first, args, kwargs = pytree.tree_unflatten(filled, layout)
            return function(first, *args, **kwargs)

        return call

    ours, names = Compiler({"strict": True, "device": device}), set()

    def compiler(module, examples):
        names.update(str(node.target) for node in module.graph.nodes)
        return ours(module, examples)

    traced = op.op
    if op.name == "nn.functional.embedding_bag":
        traced = lambda weight, ids, **rest: bags.embedding_bag(ids, weight, **rest)  # noqa: E731
    compiled = aot_function(
        called(traced),
        compiler,
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        dynamic=dynamic,
    )
    try:
        found = outcome(compiled, tensors)
    except tw.GraphError:
        return False
    except Exception:
        try:
            # With symbolic sizes, some of torch's own decompositions need dynamo.
            table = decompositions() if dynamic else None
            outcome(
                aot_function(called(op.op), nop, decompositions=table, dynamic=dynamic), tensors
            )
        except Exception:  # torch cannot trace it without us either
            return False
        raise
    wanted = outcome(called(op.op), tensors)
    for x, y in zip(found, wanted, strict=True):
        limit = max(TOLERANCES.get(each.dtype, 1e-7) for each in (y, *tensors))
        limit *= y.is_floating_point()
        # torch adds up some 16-bit floats in 16 bits, and so loses small results among large ones.
        scale = y.nan_to_num(0, 0, 0).abs().max().item() if limit > 1e-3 and y.numel() else 1
        torch.testing.assert_close(x, y, rtol=limit, atol=limit * max(scale, 1), equal_nan=True)
    seen |= names
    return True


def samples(op, dtype, count):
    learns = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    every = [*op.sample_inputs("cpu", dtype, requires_grad=learns and dtype.is_floating_point)]
    every = [x for x in every if not x.kwargs.get("dropout_p")]
    return random.Random(title(op)).sample(every, min(count, len(every)))


def compare(cases):
    """Each case is an operation, a dtype, a device and a count. Differences end with status 1."""
    seen, compared, wrong = set(), 0, 0
    for op, dtype, device, count in cases:
        for number, sample in enumerate(samples(op, dtype, count), len(op.name)):
            try:
                compared += check(op, sample, device, number % DYNAMIC == 0, seen)
            except Exception as error:
                print(f"{title(op)} of {sample.summary()}\n  {error!r}", flush=True)
                wrong += 1
                break
    print(f"{compared} samples match, and {wrong} operations differ")
    if wrong:
        sys.exit(1)
    return seen


def quick_cases(thorough):
    """Compiling them all takes minutes, so most run on the reference device."""
    spared = () if thorough else f"{LEFT_TO_TORCH} {SPELT_OUT}".split()
    compiled = 13 if thorough else 52
    for dtype, share in [(torch.float32, 1), (torch.int64, 8), (torch.bfloat16, 16)]:
        for op in filter(is_near, operations(dtype)):
            number = zlib.crc32(f"{title(op)} {dtype}".encode())
            if number % share == 0 and op.name not in spared:
                yield op, dtype, "reference" if number % compiled else "cpu", 1


def main(dtype=None, device=None, count=None, *names):
    warnings.simplefilter("ignore")
    gc.freeze()
    if dtype in (None, "--thorough"):
        missed = _OPERATORS.keys() - compare(quick_cases(thorough=bool(dtype)))
        assert len(missed) < 0.3 * len(_OPERATORS), sorted(missed)
    else:
        dtype = getattr(torch, dtype)
        chosen = (op for op in operations(dtype) if not names or op.name in names)
        compare((op, dtype, device, int(count)) for op in chosen)


if __name__ == "__main__":
    main(*sys.argv[1:])
