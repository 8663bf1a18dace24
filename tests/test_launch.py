"""The direct launch tells apart whatever Triton compiles apart, and leaves the rest to Triton."""

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import nnkit  # noqa: E402
from nnkit.kernels.triton import launch  # noqa: E402
from tests.test_backend import run_python  # noqa: E402


def body(x_ptr: tl.tensor, y, rows: tl.int64, width: int, scale: float, SIZE: tl.constexpr, STEP: tl.constexpr):
    pass


@pytest.fixture
def kernel(monkeypatch):
    """Its `searched` and `direct` list the launches that took each path."""
    function, searched, direct = triton.JITFunction(body, do_not_specialize=["rows"]), [], []
    compiled = SimpleNamespace(function="code", packed_metadata="metadata", run=lambda *values: direct.append(values))
    monkeypatch.setattr(function, "run", lambda *values, **options: searched.append(values) or compiled)
    for name, value in {"_DIRECT": True, "current_gpu": lambda: 0, "raw_stream": lambda device: "stream"}.items():
        monkeypatch.setattr(launch, name, value)
    made = launch.Kernel(function)
    made.searched, made.direct = searched, direct
    return made


def test_only_a_new_variant_goes_through_triton(kernel, device):
    x = torch.zeros(64, device=device)
    arguments = [x, None, 5, 48, 0.5, 8]
    blocks = [TensorDescriptor.from_tensor(x, [size]) for size in (16, 32)]
    others = [(0, x.half()), (0, x[1:]), (3, 47), (3, 1), (5, 16)]
    others += [(1, y) for y in (x, 0.5, 3, (x,), (x, x), (x.half(), x), *blocks)]
    for _ in range(2):
        for options in ({"STEP": 2}, {"STEP": 4}, {"STEP": 2, "num_warps": 8}, {"STEP": 2, "num_stages": 8}):
            kernel[(1,)](*arguments, **options)
        for position, other in others:
            kernel[(1,)](*arguments[:position], other, *arguments[position + 1 :], STEP=2)
        assert len(kernel.searched) == 4 + len(others)

    kernel[(7, 3)](y := torch.ones(9, device=device), None, 2**40, 64, 2.0, 8, STEP=4)
    pointer = y.data_ptr() if y.is_cuda else y
    launched = (7, 3, 1, "stream", "code", "metadata", None, None, None, pointer, None, 2**40, 64, 2.0, 8, 4)
    assert kernel.direct[-1] == launched


def test_each_device_has_its_own_variant(kernel, monkeypatch):
    for index in (0, 1, 0, 1):
        monkeypatch.setattr(launch, "current_gpu", lambda index=index: index)
        kernel[(1,)](None, None, 5, 48, 0.5, 8, 2)
    assert len(kernel.searched) == len(kernel.direct) == 2


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profilers_hook_sees_every_launch(kernel, hook, monkeypatch):
    kernel[(1,)](None, None, 5, 48, 0.5, 8, 2)
    monkeypatch.setattr(getattr(triton.knobs.runtime, hook), "calls", [print])
    kernel[(1,)](None, None, 5, 48, 0.5, 8, 2)
    assert len(kernel.searched) == 2 and not kernel.direct


@pytest.mark.parametrize(("version", "direct"), [("3.6.0", True), ("3.60.0", False), ("4.0.0", False)])
def test_an_untested_triton_launches_for_itself(version, direct):
    code = f"import triton; triton.__version__ = {version!r}\n"
    code += "from nnkit.kernels.triton import launch; print(launch._DIRECT)"
    assert run_python(code).stdout.strip() == str(direct and torch.version.hip is None)


@pytest.mark.gpu
def test_a_block_searches_for_no_kernel_twice(triton_backend, device, monkeypatch):
    if not launch._DIRECT:
        pytest.skip("this Triton launches for itself")
    block = nnkit.MHCBlock(nnkit.MoE(64, 64, 4, 2), 64).to(device, torch.bfloat16)
    x = torch.randn(100, 4, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    expected = torch.autograd.grad(block(x).sum(), x)
    monkeypatch.setattr(triton.JITFunction, "run", None)
    torch.testing.assert_close(torch.autograd.grad(block(x).sum(), x), expected, rtol=0, atol=0)
    block(x[:77]).sum().backward()
