"""A compiled module against an eager copy of it."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="the back end is for it")


def compiled(function, strict=True, dynamic=None, **options):
    torch.compiler.reset()
    options["strict"] = strict
    return torch.compile(function, backend="tensorweld", options=options, dynamic=dynamic)


def tensors_in(result):
    return [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)]


def assert_alike(found, wanted, tolerance=1e-4):
    for x, y in zip(found, wanted, strict=True):
        scale = float(y.detach().abs().max()) if y is not None and y.numel() else 0
        limit = tolerance * (y is None or y.is_floating_point())
        torch.testing.assert_close(x, y, rtol=limit, atol=limit * max(scale, 0.1))


def step(module, function, inputs):
    """Outputs, gradients and buffers."""
    module.zero_grad()
    outputs = tensors_in(function(**inputs) if isinstance(inputs, dict) else function(*inputs))
    generator = torch.Generator().manual_seed(0)
    if moving := [y for y in outputs if y.requires_grad]:
        shares = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in moving]
        torch.autograd.backward(moving, shares)
    return [*outputs, *(x.grad for x in module.parameters()), *module.buffers()]


def assert_matches(module, *calls, tolerance=1e-4, **options):
    eager, function = copy.deepcopy(module), compiled(module, **options)
    for inputs in calls:
        assert_alike(step(module, function, inputs), step(eager, eager, inputs), tolerance)
