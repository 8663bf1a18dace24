"""Calls a module, forward and backward, beside the reference on a state that is kept apart from it."""

import contextlib
import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

import nnkit
from nnkit._diagnose.accuracy import FEW, FLOAT32_FLOOR, against_eager
from tests.cases.case import Maker
from tests.every_module.cases import MODULES
from tests.every_module.cases.case import set_everywhere
from tests.every_op.test_values import every_other_element, misaligned, reversed_dimensions
from tests.harness import DTYPES, TF32_FLOOR, assert_within_bounds, upstream

FLOATS = (*DTYPES, torch.float64)
# The experts have other kernels from 65 tokens on.
LEADS = [(2, 3), (9,), (), (1,), (2, 1, 4), (0,), (2, 0), (66,)]
LAYOUTS = [torch.clone, every_other_element, reversed_dimensions, misaligned]


@dataclass(frozen=True)
class Mode:
    training: bool = True
    context: Callable = torch.enable_grad
    input_grads: bool = True
    parameter_grads: bool = True


MODES = {
    "train": Mode(),
    "no_grad": Mode(context=torch.no_grad),
    "frozen": Mode(parameter_grads=False),
    "constant inputs": Mode(input_grads=False),
    "all constant": Mode(input_grads=False, parameter_grads=False),
    "eval": Mode(training=False),
    "inference": Mode(training=False, context=torch.inference_mode),
}


@dataclass(frozen=True)
class Call:
    """All that is chosen about one call."""

    lead: tuple = LEADS[0]
    # The optional inputs whose presence is not the case's usual one.
    flipped: frozenset = frozenset()
    layout: Callable = torch.clone
    mode: str = "train"
    # With "16-bit inputs", they have autocast's dtype whatever the module has.
    autocast: str = "off"
    seed: int = 0


def cases_where(wanted, cases=MODULES, argument="module_case"):
    """The argument is not `case`, which tests/conftest.py takes for an op's."""
    chosen = [case for case in cases.values() if wanted(case)]
    return pytest.mark.parametrize(
        argument, [pytest.param(case, id=case.name, marks=[pytest.mark.tilelang] * case.tilelang) for case in chosen]
    )


every_module = cases_where(lambda case: True)


def examples(share, **more):
    """Settings with a share of the profile's examples."""
    return settings(max_examples=max(round(settings().max_examples * share), 1), **more)


def dtypes_for(backend, device):
    return [torch.float32] if (backend, device.type) == ("tilelang", "cpu") else [torch.float32, *DTYPES[:2]]


def call_fields(case, dtypes):
    """A strategy for each field of a Call."""
    return {
        "lead": st.sampled_from(LEADS),
        "flipped": st.frozensets(st.sampled_from(list(case.options))) if case.options else st.just(frozenset()),
        "layout": st.sampled_from(LAYOUTS),
        "mode": st.just("train") | st.sampled_from(list(MODES)),
        "autocast": st.sampled_from(["off", "off", "on", "16-bit inputs"] if len(dtypes) > 1 else ["off"]),
        "seed": st.integers(0, 2**16),
    }


def on_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def widened(tree):
    """A copy in float64, but for FP8 codes."""
    return on_tensors(lambda each: each.to(torch.float64 if each.dtype in FLOATS else each.dtype, copy=True), tree)


def state_of(module):
    """A copy of the state dict, with the routers' counts."""
    routers = [(name, part) for name, part in module.named_modules() if isinstance(part, nnkit.Router)]
    counts = {f"{name}.expert_counts".lstrip("."): router.expert_counts for name, router in routers}
    return on_tensors(torch.clone, dict(module.state_dict()) | counts)


def assert_identical(actual, expected):
    """Two dicts of tensors, which may be empty or FP8."""
    assert actual.keys() == expected.keys()
    for key, tensor in actual.items():
        other = expected[key]
        assert (tensor.dtype, tensor.shape, tensor.device) == (other.dtype, other.shape, other.device), key
        assert torch.equal(*(each.double() if each.is_floating_point() else each for each in (tensor, other))), key


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def is_named(key, name):
    return f".{key}".endswith(f".{name}")


@torch.no_grad()
def randomise(module, values, make):
    """Zeros and ones at the start would hide whole terms."""
    for key, tensor in module.state_dict().items():
        if draws := [draw for name, draw in values.items() if is_named(key, name)]:
            tensor.copy_(draws[0](make, tensor.shape))
        elif tensor.is_floating_point():
            tensor.copy_(make.normal(*tensor.shape, std=tensor.shape[-1] ** -0.5))


def _gradients(leaves):
    found = {}
    for name, leaf in leaves.items():
        assert leaf.grad is not None, f"{name} gets no gradient"
        if leaf.grad.is_sparse:
            # On a CPU, which adds repeated rows in a fixed order.
            found[f"sparse gradient of {name}"] = leaf.grad.cpu().double().to_dense().to(leaf)
        else:
            found[f"gradient of {name}"] = leaf.grad
    return found


class Subject:
    """A module, with the settings, dtype and state that it should have.

    All random values are drawn on the CPU, so that every device gets the same examples.
    """

    def __init__(self, case, settings, dtype, device, seed=0):
        self.case, self.settings, self.dtype, self.device = case, dict(settings), dtype, device
        torch.manual_seed(seed)
        self.module = case.build(settings, dtype=dtype)
        # Not the seed of a call, whose inputs would repeat these values.
        randomise(self.module, case.values, Maker((), dtype, "cpu", seed + 2**20))
        self.state = state_of(self.module.to(device))

    def change(self, name, value):
        set_everywhere(self.module, name, value)
        self.settings[name] = value

    def narrowest(self, call):
        return torch.bfloat16 if call.autocast != "off" and self.dtype == torch.float32 else self.dtype

    def inputs(self, call):
        """A token that is near a tie or a kink has its first input drawn again, so that none need be left out."""
        case, lead = self.case, call.lead or (1,) * self.case.sequential
        make = Maker(lead, self.narrowest(call) if call.autocast == "16-bit inputs" else self.dtype, "cpu", call.seed)

        def draw():
            return on_tensors(lambda each: each.to(self.device), case.draw_inputs(make, self.settings, call.flipped))

        inputs, state, settings = draw(), widened(self.state), SimpleNamespace(**self.settings)
        first = next(iter(inputs))
        for _ in range(200):
            if case.steady is None or (steady := case.steady(state, settings, **widened(inputs))).all():
                return inputs
            inputs[first][~steady] = draw()[first][~steady]
        raise AssertionError(f"no steady {first} was drawn")

    def _run(self, forward, parameters, inputs, call):
        """The outputs' structure, and by name the outputs, the gradients and the cache."""
        mode, given = MODES[call.mode], inputs
        inputs = on_tensors(call.layout, given)
        leaves = {name: inputs[name] for name in self.case.differentiable if name in inputs and mode.input_grads}
        leaves |= parameters if mode.parameter_grads else {}
        for leaf in leaves.values():
            leaf.requires_grad_().grad = None
        autocast = torch.autocast(self.device.type, self.narrowest(call)) if call.autocast != "off" else None
        with mode.context(), autocast or contextlib.nullcontext():
            result = forward(**inputs)
        outputs = tree_leaves(result)
        found = {f"output {position}": output.detach() for position, output in enumerate(outputs)}
        if leaves and mode.context is torch.enable_grad:
            tracked = [output for output in outputs if output.requires_grad]
            incoming = upstream(tracked, device=torch.device("cpu"))
            torch.autograd.backward(tracked, [call.layout(grad.to(self.device)) for grad in incoming])
            found |= _gradients(leaves)
        else:
            assert not any(output.requires_grad for output in outputs)
        read = [name for name, value in given.items() if isinstance(value, torch.Tensor)]
        assert_identical({name: inputs[name] for name in read}, {name: given[name] for name in read})
        cache = inputs["cache"]._asdict() if "cache" in inputs else {}
        return tree_structure(result), found | {f"cache.{name}": tensor for name, tensor in cache.items()}

    def run(self, inputs, call, forward=None):
        """`forward(module, **inputs)` replaces the plain call."""
        mode = MODES[call.mode]
        module = self.module.train(mode.training).requires_grad_(mode.parameter_grads)
        forward = functools.partial(forward, module) if forward else module
        return self._run(forward, dict(module.named_parameters()), inputs, call)

    def _run_reference(self, state, inputs, call):
        forward = functools.partial(self.case.reference, state, SimpleNamespace(**self.settings))
        return self._run(forward, {key: state[key] for key, _ in self.module.named_parameters()}, inputs, call)

    def _floor(self, call, tensor):
        dtype = self.narrowest(call)
        if dtype == torch.float32:
            return FLOAT32_FLOOR
        floor = TF32_FLOOR if self.case.tf32 else FLOAT32_FLOOR
        few = min(torch.Size(call.lead).numel(), tensor.numel()) < FEW
        return floor + 2 * torch.finfo(dtype).eps if few and self.case.rounds_inside else floor

    def deviations(self, call):
        inputs, after, mode = self.inputs(call), on_tensors(torch.clone, self.state), MODES[call.mode]
        structure, actual = self.run(inputs, call)
        expected_structure, eager = self._run_reference(after, inputs, call)
        _, truth = self._run_reference(widened(self.state), widened(inputs), Call(mode=call.mode))
        assert structure == expected_structure and actual.keys() == eager.keys()
        if mode.training and mode.context is torch.enable_grad:
            self.state = on_tensors(torch.Tensor.detach, after)
        for name, ours in actual.items():
            yield from against_eager(name, ours, eager[name], truth[name], self._floor(call, ours))

    def check(self, call):
        """The call's outputs, gradients and cache, and the state after it."""
        assert_within_bounds(self.deviations(call))
        self.assert_state()

    def assert_state(self):
        assert_identical(state_of(self.module), self.state)
