"""Plans: a launcher runs only until its call is recorded, and the replay does what it would have done."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import nnkit  # noqa: E402
from nnkit import _signature  # noqa: E402
from nnkit.kernels.triton import launch  # noqa: E402
from tests.harness import assert_same_bits  # noqa: E402
from tests.test_backend import run_python  # noqa: E402


def call(launcher, *arguments):
    return launch.call(launcher, _signature.signature_of(arguments), arguments)


def test_a_launcher_runs_again_for_whatever_it_could_tell_apart(device):
    runs, x = [], torch.zeros(8, 8, device=device)

    def launcher(*arguments):
        runs.append(1)

    flat = torch.zeros(99, device=device)
    tensors = [x, x.half(), x.T, x[:4], x.to("meta"), flat[1:65].view(8, 8), flat[5:69].view(8, 8), [x], [x, x]]
    signatures = [*tensors, None, 0, 0.0, -0.0, False, 1, 1.0, True, "1", torch.float16, [True], [False]]
    for value in signatures * 4:
        call(launcher, value)
    call(launcher, flat[4:68].view(8, 8))
    assert len(runs) == 2 * len(signatures)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    call(launcher, x)
    torch.backends.cuda.matmul.fp32_precision = before
    assert len(runs) == 2 * len(signatures) + 1


def test_a_tensor_that_was_given_twice_need_not_be_again(device):
    def launcher(a, b, listed):
        ascending, order = (a - 2 * b + 4 * listed[1]).sort()
        return a.new_empty(3).copy_(ascending), [order, listed[0] * 2]

    same = torch.randn(3, device=device)
    for _ in range(2):
        call(launcher, same, same, [same, same])
    a, b, *listed = torch.randn(4, 4, device=device)[:, :3]
    assert_same_bits(call(launcher, a, b, listed), launcher(a, b, listed))


def test_scratch_is_freed_after_its_last_use_and_a_plan_holds_no_tensor(device, monkeypatch):
    scratch, alive = [], []
    note = {(1,): lambda tensor: scratch.append(weakref.ref(tensor))}
    look = {(1,): lambda: alive.append(scratch[-1]() is not None)}
    monkeypatch.setattr(launch, "_DIRECT", False)

    def launcher(x):
        launch.Kernel(note)[(1,)](x.new_empty(5))
        launch.Kernel(look)[(1,)]()
        return x.new_empty(2)

    for _ in range(3):
        x = torch.zeros(3, device=device)
        given, made = weakref.ref(x), weakref.ref(call(launcher, x))
        del x
        assert given() is None and made() is None
    assert alive == [False] * 3


@pytest.fixture
def kernel(monkeypatch):
    """Its `searched` and `direct` list the launches that took each path."""

    def body(x_ptr, pair, block, rows, SIZE, STEP):
        pass

    function, searched, direct = triton.JITFunction(body), [], []
    compiled = SimpleNamespace(function="code", packed_metadata="metadata", run=lambda *values: direct.append(values))
    monkeypatch.setattr(function, "run", lambda *values, **options: searched.append(values) or compiled)
    for name, value in {"_DIRECT": True, "current_gpu": lambda: 0, "raw_stream": lambda device: "stream"}.items():
        monkeypatch.setattr(launch, name, value)

    def launcher(x, y):
        block = TensorDescriptor.from_tensor(y, [16])
        launch.Kernel(function)[(7, 3)](x, (y, None), block, len(x), STEP=2, SIZE=8, num_warps=4)

    return SimpleNamespace(launcher=launcher, searched=searched, direct=direct)


def test_a_plan_calls_the_compiled_kernel_on_the_new_tensors(kernel, device):
    for x, y in torch.zeros(3, 2, 64, device=device):
        call(kernel.launcher, x, y)
    ((*start, pointer, pair, block, rows, size, step),) = kernel.direct
    assert len(kernel.searched) == 2 and start == [7, 3, 1, "stream", "code", "metadata", None, None, None]
    assert (pointer if x.is_cuda else pointer.data_ptr(), rows, size, step) == (x.data_ptr(), 64, 8, 2)
    assert (pair[0] if y.is_cuda else pair[0].data_ptr()) == y.data_ptr() and pair[1] is None
    assert block.base is y and block.block_shape == [16]


@pytest.mark.parametrize("scratch", [0, 128])
def test_a_plan_skips_tritons_wrapper_unless_that_allocates_scratch(scratch):
    sizes = {"global_scratch_size": scratch, "profile_scratch_size": 0}
    run = SimpleNamespace(launch="stub", launch_cooperative_grid=False, launch_pdl=True, **sizes)
    assert launch._innermost(run) == ((run, ()) if scratch else ("stub", (False, True, None, None)))


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profilers_hook_sees_every_launch(kernel, hook, monkeypatch):
    for _ in range(2):
        call(kernel.launcher, *torch.zeros(2, 64))
    monkeypatch.setattr(getattr(triton.knobs.runtime, hook), "calls", [print])
    call(kernel.launcher, *torch.zeros(2, 64))
    assert len(kernel.searched) == 3 and not kernel.direct


def test_no_plan_is_made_where_torch_calls_cannot_be_seen():
    with torch._C.DisableTorchFunction():
        assert [call(torch.neg, torch.tensor(value)).item() for value in (1, 2, 3)] == [-1, -2, -3]


def test_a_signature_keeps_no_sublayer_alive():
    sublayer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    assert _signature.signature_of([sublayer])
    held = weakref.ref(type(sublayer))
    del sublayer
    gc.collect()
    assert held() is None


def test_a_recording_that_fails_leaves_no_plan():
    failures = [False, True, False]

    def launcher(x):
        doubled = 2 * x
        if failures.pop(0):
            raise torch.OutOfMemoryError
        return doubled + 1

    call(launcher, torch.ones(1))
    with pytest.raises(torch.OutOfMemoryError):
        call(launcher, torch.ones(1))
    assert [call(launcher, torch.tensor([value])).item() for value in (2.0, 3.0)] == [5, 7]


def test_shapes_that_never_return_are_forgotten(monkeypatch):
    monkeypatch.setattr(_signature, "_MOST_KNOWN", 5)
    for size in range(20):
        call(torch.neg, torch.ones(size))
        assert 0 < len(_signature.KNOWN) <= 5


@pytest.mark.parametrize(("version", "direct"), [("3.6.0", True), ("3.60.0", False), ("4.0.0", False)])
def test_an_untested_triton_launches_for_itself(version, direct):
    code = f"import triton; triton.__version__ = {version!r}\n"
    code += "from nnkit.kernels.triton import launch; print(launch._DIRECT)"
    assert run_python(code).stdout.strip() == str(direct and torch.version.hip is None)


@pytest.mark.gpu
@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("tokens", [16, 100])
def test_a_block_replays_on_any_stream(direct, tokens, triton_backend, device, monkeypatch):
    if direct and not launch._DIRECT:
        pytest.skip("this Triton launches for itself")
    monkeypatch.setattr(launch, "_DIRECT", direct)
    block = nnkit.MHCBlock(nnkit.MoE(64, 64, 4, 2), 64).to(device, torch.bfloat16)
    x = torch.randn(tokens, 4, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    expected, _ = (torch.autograd.grad(block(x).sum(), x) for _ in range(2))
    if direct:
        monkeypatch.setattr(triton.JITFunction, "run", None)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A launch on another stream would read `late` before it is written.
        torch.cuda._sleep(10**8)
        late = x.detach().clone().requires_grad_()
        assert_same_bits(torch.autograd.grad(block(late).sum(), late), expected)
