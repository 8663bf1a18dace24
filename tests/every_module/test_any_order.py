"""One module is called, changed, trained, cast, copied and reloaded, in any order, and stays the reference's equal.

Each change is followed by a call that differs from the last in nothing else, which anything remembered too
broadly about that last call would get wrong.
"""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import nnkit
from tests.every_module.harness import (
    MODES,
    Call,
    Subject,
    assert_identical,
    call_fields,
    dtypes_for,
    every_module,
    examples,
    is_named,
    on_tensors,
    through_a_file,
)
from tests.every_op.test_values import misaligned, reversed_dimensions
from tests.harness import DTYPES

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

RATE = 2.0**-6


def is_interpreted(backend, device):
    return (backend, device.type) == ("triton", "cpu")


def cast(subject, dtype, method="to"):
    def converted(key, tensor):
        kept = any(is_named(key, name) for name in subject.case.float32)
        return tensor.to(dtype) if tensor.dtype in DTYPES and not kept else tensor

    getattr(subject.module, method)(dtype)
    subject.dtype, subject.state = dtype, {key: converted(key, tensor) for key, tensor in subject.state.items()}


def counts_in(state):
    """Each router's counts, by the start of its keys."""
    return {key.removesuffix("expert_counts"): each for key, each in state.items() if is_named(key, "expert_counts")}


def assert_refuses_wrong_inputs(subject, call):
    """Each fault is the only difference from a call that has passed."""
    inputs, module = subject.inputs(call), subject.module
    tensors = [name for name, value in inputs.items() if torch.is_tensor(value)]
    faults = [{name: inputs[name].to(torch.int8)} for name in tensors]
    faults += [{name: inputs[name].expand(3, *inputs[name].shape)} for name in tensors[1:]]
    for fault in faults:
        with pytest.raises((TypeError, ValueError)):
            module(**inputs | fault)
    subject.assert_state()


def assert_refuses_wrong_settings(subject, call):
    inputs = subject.inputs(call)
    for name in subject.case.changeable:
        if not isinstance(value := subject.settings[name], bool):
            subject.change(name, -2)
            with pytest.raises((TypeError, ValueError)):
                subject.module(**inputs)
            subject.change(name, value)
    subject.assert_state()


def machine_for(case, backend, device):
    dtypes = dtypes_for(backend, device)
    fields = call_fields(case, dtypes)

    class AnyOrder(RuleBasedStateMachine):
        @initialize(settings=case.settings(any_size=backend == "eager"), seed=st.integers(0, 2**16))
        def build(self, settings, seed):
            self.subject, self.call = Subject(case, settings, torch.float32, device, seed), Call(seed=seed)
            # The interpreter is slow, so it comes only when a rule asks for it.
            self.backend = "eager" if is_interpreted(backend, device) else backend
            self.check()

        def check(self, **changes):
            self.call = replace(self.call, **changes)
            with nnkit.use_backend(self.backend):
                self.subject.check(self.call)

        @rule(field=st.sampled_from(list(fields)), data=st.data())
        def call_in_another_way(self, field, data):
            self.check(**{field: data.draw(fields[field])})

        @precondition(lambda self: case.changeable)
        @rule(data=st.data())
        def change_a_setting(self, data):
            name = data.draw(st.sampled_from(case.changeable))
            self.subject.change(name, data.draw(st.sampled_from(case.choices[name][::-1])))
            self.check()

        @rule()
        def call_with_wrong_inputs(self):
            # With other options, one input may make another unused.
            self.check(flipped=frozenset())
            with nnkit.use_backend(self.backend):
                assert_refuses_wrong_inputs(self.subject, self.call)

        @precondition(lambda self: backend != "eager")
        @rule()
        def switch_backend(self):
            self.backend = backend if self.backend == "eager" else "eager"
            self.check()

        @precondition(lambda self: list(self.subject.module.parameters()))
        @rule(balance=st.booleans())
        def train(self, balance):
            self.check(mode="train")
            module, state = self.subject.module, self.subject.state
            with torch.no_grad():
                for key, param in module.named_parameters():
                    step = RATE * param.grad.cpu().float().to_dense().sign().to(param)
                    param -= step
                    state[key] = state[key] - step
            if balance and counts_in(state):
                self.balance(module, state)
            self.subject.assert_state()

        def balance(self, module, state):
            loads = nnkit.balance_experts(module, RATE)
            assert_identical({f"{name}.".lstrip("."): load.counts for name, load in loads.items()}, counts_in(state))
            for prefix, counts in counts_in(state).items():
                if (key := prefix + "e_score_correction_bias") in state:
                    state[key] = state[key] + RATE * (counts.sum() - len(counts) * counts).sign()
                counts.zero_()

        @rule(mode=st.sampled_from(["inference", "no_grad", "eval"]))
        def evaluate(self, mode):
            self.check(mode=mode)

        @rule(dtype=st.sampled_from(dtypes[::-1]), method=st.sampled_from(["to", "type"]))
        def cast(self, dtype, method):
            cast(self.subject, dtype, method)
            self.check()

        @rule(pickled=st.booleans())
        def copy(self, pickled):
            original = self.subject.module
            self.subject.module = pickle.loads(pickle.dumps(original)) if pickled else copy.deepcopy(original)
            # A copy that still shared a tensor would show this.
            on_tensors(torch.Tensor.zero_, dict(original.state_dict()))
            self.check()

        @rule(assign=st.booleans())
        def save_and_load(self, assign):
            subject = self.subject
            saved = through_a_file(subject.module.state_dict())
            if device.type == "cuda":
                # The kernels read only a pinned host table, and one that is assigned stays as it came.
                pinned = {key: each.pin_memory() for key, each in saved.items() if each.is_cpu}
                saved.update(pinned)
            subject.module = case.build(subject.settings, device="meta" if assign else device, dtype=subject.dtype)
            subject.module.load_state_dict(saved, assign=assign)
            for counts in counts_in(subject.state).values():
                counts.zero_()
            self.check()

    return AnyOrder


@every_module
def test_any_order(module_case, backend, device):
    chosen = examples(1 / 2 if backend == "eager" else 1 / 6, stateful_step_count=12 if backend == "eager" else 6)
    run_state_machine_as_test(machine_for(module_case, backend, device), settings=chosen)


@every_module
def test_each_single_change_between_two_calls(module_case, backend, device):
    """Random orders may miss a change. This makes every kind once."""
    subject = Subject(module_case, module_case.example, torch.float32, device)
    # Backward takes most of the interpreter's time, so there only the last call has one.
    call = Call((1, 3), mode="no_grad" if is_interpreted(backend, device) else "train")
    narrow = len(dtypes_for(backend, device)) > 1
    subject.check(call)
    assert_refuses_wrong_inputs(subject, call)
    # Only here: other calls may override a setting, or have no use for it.
    assert_refuses_wrong_settings(subject, call)
    changes = [{"layout": reversed_dimensions}, {"layout": misaligned}, {"lead": (2,)}]
    changes += [{"autocast": "on"}] * narrow
    changes += [{"flipped": frozenset([name])} for name in module_case.options]
    for change in changes:
        subject.check(replace(call, **change))
    for name in module_case.changeable:
        subject.change(name, module_case.choices[name][1])
        subject.check(call)
    if narrow:
        cast(subject, torch.bfloat16)
    for mode in ["inference", "train"] if is_interpreted(backend, device) else MODES:
        subject.check(replace(call, mode=mode))
