"""What every public module promises about its construction, casting and storage."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.optim import swa_utils

import nnkit
from tests.cases.case import Maker
from tests.every_module import cases
from tests.every_module.harness import is_named
from tests.harness import assert_same_bits, map_tensors, tensors_in


def example(case):
    """build(**placement), and arguments() for its forward."""
    settings = case.example | case.positional

    def arguments():
        given = case.draw_inputs(Maker((2, 3), torch.float32, "cpu"), settings)
        required = {name: value for name, value in given.items() if name not in case.options}
        return list(inspect.signature(getattr(nnkit, case.name).forward).bind(None, **required).args[1:])

    return functools.partial(case.build, settings), arguments


MODULES = {name: example(case) for name, case in cases.MODULES.items()}

every_module = pytest.mark.parametrize("name", MODULES)


def inputs(name, device):
    return map_tensors(lambda tensor: tensor.to(device), MODULES[name][1]())


@every_module
def test_meta_then_reset_initialises_everything(name, device):
    module = MODULES[name][0](device="meta")
    assert all(tensor.is_meta for tensor in [*module.parameters(), *module.buffers()])
    module.to_empty(device=device)
    # As a byte it is two INT4 codes of -8, which no fresh weight has.
    unset = -120
    with torch.no_grad():
        for tensor in [*module.parameters(), *module.buffers()]:
            tensor.fill_(torch.nan if tensor.is_floating_point() else unset)
    for part in module.modules():
        if hasattr(part, "reset_parameters"):
            part.reset_parameters()
    assert all(
        tensor.isfinite().all() and (tensor != unset).all() for tensor in [*module.parameters(), *module.buffers()]
    )
    assert all(output.isfinite().all() for output in tensors_in(module(*inputs(name, device))))
    assert module.extra_repr()


@every_module
def test_copies_and_safetensors_give_the_same_outputs(name, device):
    module, arguments = MODULES[name][0](device=device), inputs(name, device)
    reloaded = MODULES[name][0](device=device)
    reloaded.load_state_dict(load(save(module.state_dict())))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), reloaded):
        assert_same_bits(twin(*arguments), module(*arguments))


@pytest.mark.parametrize("storage", ["device", "host"])
def test_an_fp8_table_survives_pickle(storage, device):
    layer = nnkit.Engram(8, 31, heads=1, row_width=32, fp8=True, storage=storage, device=device)
    twin = pickle.loads(pickle.dumps(layer))
    assert twin.embed.weight.dtype == layer.embed.weight.dtype == torch.float8_e4m3fn
    arguments = torch.randn(3, 4, 8, device=device), torch.randint(31, (3, 2), device=device)
    assert_same_bits(twin(*arguments), layer(*arguments))


@every_module
def test_bfloat16_spares_what_must_be_float32(name, device):
    module = MODULES[name][0]()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.fill_(7.001)
    for param in module.parameters():
        param.grad = param.detach().clone()
    cast = nn.Sequential(module).to(device, torch.bfloat16)[0].state_dict(keep_vars=True)
    built = MODULES[name][0](device=device, dtype=torch.bfloat16).state_dict()
    for key, tensor in cast.items():
        assert (tensor.dtype, tensor.device) == (built[key].dtype, device), key
        if tensor.is_floating_point():
            dtype = torch.float32 if any(is_named(key, end) for end in cases.MODULES[name].float32) else torch.bfloat16
            assert_same_bits(tensor.detach(), torch.full_like(tensor, 7.001, dtype=dtype))
            assert tensor.grad is None or torch.equal(tensor.grad, tensor), key


@pytest.mark.parametrize("name", [name for name in MODULES if name.startswith(("MHC", "EngramGate", "Compressed"))])
def test_compiles_to_one_graph(name, backend, device):
    module, arguments = MODULES[name][0](device=device), inputs(name, device)
    tracked = [arguments[0].requires_grad_(), *module.parameters()]
    torch.compiler.reset()
    outputs = [each(*arguments) for each in (module, torch.compile(module, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), tracked) for output in outputs))


@every_module
def test_an_assigned_bfloat16_export_and_a_cast_by_type_spare_what_must_be_exact(name):
    built = MODULES[name][0](dtype=torch.bfloat16).state_dict()
    assigned, typed = MODULES[name][0](device="meta"), MODULES[name][0]().type(torch.bfloat16)
    export = {key: tensor.bfloat16() if tensor.is_floating_point() else tensor for key, tensor in built.items()}
    assigned.load_state_dict(export, assign=True)
    for module in (assigned, typed):
        assert [each.dtype for each in module.state_dict().values()] == [each.dtype for each in built.values()]


@pytest.mark.parametrize(
    "mean",
    [{}, {"avg_fn": swa_utils.get_ema_avg_fn(0.9)}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}],
    ids=["equal", "ema", "multi"],
)
def test_weight_averaging_copies_the_constants(mean, device):
    def build():
        hashed = nnkit.Router(8, 256, 6, hash_vocab_size=99)
        table, rest = nnkit.Engram(8, 31, row_width=32, fp8=True), [nnkit.Router(8, 4, 2), nnkit.Int4Linear(64, 4)]
        return nn.Sequential(nnkit.NgramHash(16, 2**24, token_map=range(16)), hashed, table, *rest).to(device)

    averaged = copy.deepcopy(swa_utils.AveragedModel(build(), use_buffers=True))
    vars(averaged).update(mean)
    for step in range(4):
        model = build()
        model[3].e_score_correction_bias.fill_(step)
        averaged.update_parameters(model)
    found, last = dict(averaged.module.named_buffers()), dict(model.named_buffers())
    assert 0 < found.pop("3.e_score_correction_bias")[0] < last.pop("3.e_score_correction_bias")[0]
    assert found.keys() == last.keys() and len(found) == 11
    assert_same_bits(found, last)


def test_a_subclass_of_the_average_can_run_the_model_as_it_updates():
    class Checked(swa_utils.AveragedModel):
        def update_parameters(self, model, ids):
            super().update_parameters(model)
            return self(ids)

    hasher, ids = nnkit.NgramHash(16, 31), torch.randint(16, (9,))
    averaged = Checked(hasher, avg_fn=swa_utils.get_ema_avg_fn(), use_buffers=True)
    assert all(torch.equal(averaged.update_parameters(hasher, ids=ids), hasher(ids)) for _ in range(3))
    assert len(list(hasher.buffers())) == 3


@pytest.mark.parametrize("assign", [False, True])
def test_integers_that_were_exported_as_floats_load_only_if_they_are_exact(assign):
    def export(module):
        return {key: tensor.bfloat16() for key, tensor in module.state_dict().items()}

    saved, loaded = (nnkit.Router(8, 256, 2, hash_vocab_size=512) for _ in range(2))
    loaded.load_state_dict(export(saved), assign=assign)
    assert_same_bits(loaded.tid2eid, saved.tid2eid)
    for module in (nnkit.Router(8, 257, 2, hash_vocab_size=512), nnkit.NgramHash(16, 31)):
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(RuntimeError, match=r"got integers that torch\.bfloat16 has rounded"):
            module.load_state_dict(export(module), assign=assign)
        assert_same_bits(module.state_dict(), before)
