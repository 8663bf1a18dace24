"""A device of type "npu" that computes on the CPU. Importing this changes torch for good, so only subprocesses do.

Like a real one, it has no float64, has torch_npu's grouped product instead of torch's, and mixes with no CPU tensor but
a scalar or an index. It says nothing about which other operators torch_npu has.
"""

import contextlib
import itertools
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
TAKE_CPU_TENSORS = (aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten.index_put)


class Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_properties(self, index):
        return SimpleNamespace(name="Stand-in", vector_core_num=56, total_memory=2**36)


backend_registration._setup_privateuseone_for_python_backend("npu", Module())
NPU = torch.device("npu", 0)
# Autocast can be switched on, but casts nothing by itself.
AUTOCAST = torch.library.Library("_", "IMPL")
AUTOCAST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

# The arguments of torch_npu 2.14's operator that unquantised products use, in its order and with its defaults.
OPERATORS = torch.library.Library("npu", "DEF")
OPERATORS.define(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor? group_list=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0) -> Tensor[]"
)
# The `group_type` of each call.
grouped_calls = []


@torch.library.impl(OPERATORS, "npu_grouped_matmul", "CPU")
def grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    """One tensor in, one weight and one out, within the documented limits. What it need not write is NaN."""
    (x,), (weight,) = x, weight
    assert split_item in (2, 3) and group_type in (0, 2) and group_list_type in (0, 1)
    assert x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
    assert group_list.dtype == torch.int64 and group_list.ndim == 1 and 0 < len(group_list) <= 1024
    assert x.ndim == 2 and x.numel() and x.shape[1] == weight.shape[-2]
    for matrix in (x, weight):
        assert matrix.is_contiguous() or matrix.mT.is_contiguous()
        assert matrix.shape[-1 if matrix.is_contiguous() else -2] < 65536
    ends = [0, *(group_list.cumsum(0) if group_list_type else group_list).tolist()]
    assert ends == sorted(ends) and ends[-1] == x.shape[group_type // 2]
    spans = [slice(*pair) for pair in itertools.pairwise(ends)]
    grouped_calls.append(group_type)
    if group_type == 2:
        # x must be transposed, which only a tensor that is not contiguous can be, and the weight must not be.
        assert not x.is_contiguous() and weight.ndim == 2 and weight.is_contiguous()
        unwritten = x.new_full((len(x), weight.shape[1]), torch.nan)
        return [torch.stack([x[:, span] @ weight[span] if span.start < span.stop else unwritten for span in spans])]
    assert x.is_contiguous() and weight.ndim == 3
    return [torch.cat([x[span] @ matrix for span, matrix in zip(spans, weight, strict=True)])]


class OnNPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("an NPU has no float64")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=NPU, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnNPU({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    from_npu, target = any(isinstance(each, OnNPU) for each in tensors), kwargs.get("device")
    to_npu = target.type == "npu" if target else from_npu
    if not from_npu and not to_npu:
        return func(*args, **kwargs)
    if "grouped_mm" in func.name():
        raise NotImplementedError(func.name())
    if func.overloadpacket not in TAKE_CPU_TENSORS and from_npu and any(each.is_cpu and each.ndim for each in tensors):
        raise RuntimeError(f"{func.name()} got tensors on both the NPU and the CPU")
    if func.namespace == "nnkit":
        # The library's own operators run their Python on this device.
        with Dispatch():
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), *args, **kwargs)
    held_args, held_kwargs = tree_map_only(OnNPU, lambda each: each.held, (args, kwargs))
    result = func(*held_args, **held_kwargs | ({"device": torch.device("cpu")} if target else {}))
    if func.overloadpacket is aten.copy_:
        return args[0]
    return (
        return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, OnNPU, result))
        if to_npu
        else result
    )


class Dispatch(TorchDispatchMode):
    """Catches the factories, which have no tensor to dispatch on."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class FromLists(TorchFunctionMode):
    """`torch.tensor` copies to its device out of any dispatch mode's sight."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") and not torch.is_tensor(args[0]):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return func(*args, **kwargs)


@contextlib.contextmanager
def running():
    with Dispatch(), FromLists(), torch.autograd.set_multithreading_enabled(False):
        yield
