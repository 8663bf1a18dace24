"""The cache of compiled kernels tells apart whatever Triton compiles apart."""

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from nnkit.kernels.triton.direct import Direct  # noqa: E402


def kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.int64, width: int, scale: float, SIZE: tl.constexpr):
    pass


def test_only_a_new_variant_goes_through_triton(monkeypatch):
    function, reused = triton.JITFunction(kernel, do_not_specialize=["rows"]), []
    compiled = SimpleNamespace(function=0, packed_metadata=0, run=lambda *arguments: reused.append(arguments))
    monkeypatch.setattr(function, "run", lambda *arguments, **options: compiled)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    launch, x, options = Direct(function), torch.zeros(4), {"num_warps": 4}
    arguments = [x, None, 5, 48, 0.5, 8]

    launch(1, options, *arguments)
    launch(1, {"num_warps": 8}, *arguments)
    for position, other in [(0, x.half()), (1, x), (3, 47), (3, 1), (5, 16)]:
        launch(1, options, *arguments[:position], other, *arguments[position + 1 :])
    assert not reused
    launch(7, options, y := torch.ones(9), None, 2**40, 64, 2.0, 8)
    assert [(each[0], *each[-6:]) for each in reused] == [(7, y.data_ptr(), None, 2**40, 64, 2.0, 8)]


def test_a_number_of_no_fixed_type_is_refused():
    def loose(x_ptr, count, SIZE: tl.constexpr):
        pass

    with pytest.raises(TypeError, match="count"):
        Direct(triton.JITFunction(loose))
