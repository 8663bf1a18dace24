"""Every module against a reference that is composed from the functional layer, in float64, on every backend."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnkit
from tests.every_module.cases import MODULES, OPTIMIZERS
from tests.every_module.harness import Call, Subject, call_fields, dtypes_for, every_module, examples

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


@pytest.mark.parametrize(("base", "cases"), [(torch.nn.Module, MODULES), (torch.optim.Optimizer, OPTIMIZERS)])
def test_every_public_class_has_a_case(base, cases):
    public = {name: getattr(nnkit, name) for name in nnkit.__all__}
    assert set(cases) == {name for name, each in public.items() if inspect.isclass(each) and issubclass(each, base)}


@pytest.mark.parametrize("case", [*MODULES.values(), *OPTIMIZERS.values()], ids=lambda case: case.name)
def test_a_case_draws_every_setting(case):
    settings = inspect.signature(getattr(nnkit, case.name)).parameters
    given = {"sublayer", "layers", "params", "model", "group", "device", "dtype", *getattr(case, "tested_apart", ())}
    assert settings.keys() - given <= case.example.keys()


@every_module
def test_matches_the_reference(module_case, backend, device):
    dtypes = dtypes_for(backend, device)

    # An example costs the kernels a compilation, or the interpreter's time.
    @examples({"eager": 2, "triton": 1 / 4, "tilelang": 1 / 6}[backend])
    @given(module_case.settings(), st.sampled_from(dtypes), st.builds(Call, **call_fields(module_case, dtypes)))
    def check(settings, dtype, call):
        Subject(module_case, settings, dtype, device, call.seed).check(call)

    check()
