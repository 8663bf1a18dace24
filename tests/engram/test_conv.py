"""Engram's convolution: sequences, documents, histories and masks, which the generic suites know nothing of."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

import nnkit
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, in_float64, leaves, prepare, run

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

CASE = CASES["engram_conv"]
PER_TOKEN = ("x", "kv", "mask", "document_ids")


def batch(device, size, length, dtype=torch.float32, **sizes):
    """Arguments with x [size, length, streams, width]."""
    arguments = CASE.inputs(Maker((size, length), dtype, device), **{"streams": 2, "width": 24, "dilation": 3} | sizes)
    batched = (*PER_TOKEN, "history", "last_document")
    return {name: value[0] if name in batched else value for name, value in arguments.items()}


def part(arguments, *index):
    return arguments | {name: arguments[name][index] for name in PER_TOKEN if name in arguments}


def test_the_definition_passes_gradcheck():
    sizes = {"width": 3, "dilation": 1, "masked": True, "documents": True, "cached": True}
    arguments = prepare(CASE, in_float64(batch("cpu", 1, 5, **sizes)))

    def output(*tensors):
        return CASE.definition(**arguments | dict(zip(CASE.differentiable, tensors, strict=True)))[0]

    assert torch.autograd.gradcheck(output, leaves(CASE, arguments), fast_mode=True)


def test_the_residual_is_added_after_the_convolution(backend, device):
    arguments = batch(device, 2, 14)
    x, gate_weights = arguments["x"], (arguments["weight_hidden"], arguments["weight_embed"])
    w = nnkit.functional.engram_gate(x.double(), arguments["kv"], *gate_weights) - x
    channels = (F.rms_norm(w, (24,), eps=1e-5) * arguments["norm_weight"]).flatten(-2).mT
    mixed = F.conv1d(F.pad(channels, (9, 0)), arguments["weight"].double().view(-1, 1, 4), dilation=3, groups=48)
    torch.testing.assert_close(CASE.op(**arguments)[0], (x + w + F.silu(mixed.mT).reshape(x.shape)).float())


def test_small_values_reach_the_gates_through_the_norm(triton_backend, device):
    # Only where w² is near the norm's eps does the normed value depend on the gate.
    arguments = batch(device, 2, 11)
    arguments["kv"][..., -24:] *= 5e-3
    assert_matches_definition(CASE, arguments)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_documents_are_separate_sequences(id_dtype, triton_backend, device):
    arguments = batch(device, 1, 24)
    # The one token between two documents of the same id is less than a dilation long, and its NaN stays there.
    ids = torch.tensor([[5] * 10 + [0] + [5] * 13], dtype=id_dtype, device=device)
    arguments["kv"][0, 10] = torch.nan
    together = CASE.op(**arguments, document_ids=ids)[0]
    for span in (slice(0, 10), slice(11, 24)):
        assert_same_bits(together[:, span], CASE.op(**part(arguments, slice(None), span))[0])


def test_a_sequences_bits_do_not_depend_on_its_batch(triton_backend, device):
    size, length = (40, 103) if device.type == "cuda" else (4, 13)
    arguments = batch(device, size, length, torch.bfloat16, masked=True, documents=True)
    together = CASE.op(**arguments)[0]
    assert_same_bits(CASE.op(**part(arguments, slice(2, 3)))[0], together[2:3])
    assert_same_bits(CASE.op(**part(arguments, slice(None), slice(0, 5)))[0], together[:, :5])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_masked_tokens_kv_is_harmless(backend, device):
    case, arguments = replace(CASE, steady=None), batch(device, 2, 8, dilation=2, masked=True, cached=True)
    arguments["mask"][:, 3] = arguments["mask"][:, 6] = False
    expected = run(case, case.op, arguments)
    arguments["kv"][:, 3], arguments["kv"][:, 6] = torch.nan, torch.inf
    assert_same_bits(run(case, case.op, arguments).tensors, expected.tensors)


@pytest.mark.parametrize(("size", "length", "dilation"), [(0, 3, 3), (9, 1, 3), (3, 20, 7), (1, 25, 19)])
def test_odd_sizes_with_a_history(size, length, dilation, triton_backend, device):
    assert_matches_definition(CASE, batch(device, size, length, dilation=dilation, documents=True, cached=True))


def test_another_documents_history_is_harmless(backend, device):
    case, arguments = replace(CASE, steady=None), batch(device, 2, 8, documents=True, cached=True)
    arguments["last_document"][1] = 7
    expected = run(case, case.op, arguments)
    arguments["history"][1] = torch.nan
    assert_same_bits(run(case, case.op, arguments).tensors, expected.tensors)


def test_programs_share_a_row_along_a_chain(triton_backend, device):
    # The interpreter runs one program at a time, so there the first of a row gives up waiting, and runs again.
    sizes = {"streams": 1, "width": 4096 + 16, "dilation": 2, "masked": True, "documents": True, "cached": True}
    assert_matches_definition(CASE, batch(device, 2, 17, **sizes))


@pytest.mark.gpu
def test_a_row_of_more_programs_than_can_run_at_once(triton_backend, device):
    # A program of 8 streams takes 256 columns, and all of a multiprocessor's registers.
    width = 256 * (torch.cuda.get_device_properties(device).multi_processor_count + 2)
    assert_matches_definition(CASE, batch(device, 1, 30, torch.bfloat16, streams=8, width=width))


def layer_and_inputs(device, length):
    layer = nnkit.Engram(16, 40, heads=2, row_width=3, streams=2, conv=True, device=device)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    x, rows = torch.randn(3, length, 2, 16, device=device), torch.randint(40, (3, length, 4), device=device)
    mask = torch.rand(3, length, device=device) < 0.9
    return layer, (x, rows, mask, (torch.rand(3, length, device=device) < 0.1).cumsum(-1))


def test_pieces_equal_one_pass_and_leave_the_definitions_cache(triton_backend, device):
    layer, inputs = layer_and_inputs(device, 24)
    cache, eager_cache, parts = layer.new_cache(3), layer.new_cache(3), []
    with torch.no_grad():
        for x, rows, mask, ids in zip(*(tensor.split([4, 0, 1, 1, 13, 5], 1) for tensor in inputs), strict=True):
            parts.append(layer(x, rows, mask=mask, document_ids=ids, cache=cache))
            with nnkit.use_backend("eager"):
                layer(x, rows, mask=mask, document_ids=ids, cache=eager_cache)
            torch.testing.assert_close(cache, eager_cache)
        torch.testing.assert_close(torch.cat(parts, 1), layer(*inputs[:2], mask=inputs[2], document_ids=inputs[3]))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_backward_sees_the_history_that_forward_saw(compiled, triton_backend, device):
    layer, inputs = layer_and_inputs(device, 12)

    def gradients(function):
        cache, loss = layer.new_cache(3), 0
        for x, rows, mask, ids in zip(*(tensor.split([7, 5], 1) for tensor in inputs), strict=True):
            loss = loss + function(x, rows, mask=mask, document_ids=ids, cache=cache).sin().sum()
        return torch.autograd.grad(loss, list(layer.parameters()))

    torch.compiler.reset()
    actual = gradients(torch.compile(layer, fullgraph=True) if compiled else layer)
    with nnkit.use_backend("eager"):
        torch.testing.assert_close(actual, gradients(layer), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [False, True])
def test_long_chains_with_masks_and_documents(cached, triton_backend, device):
    sizes = {"streams": 4, "width": 4096, "dilation": 4, "masked": True, "documents": True, "cached": cached}
    assert_matches_definition(CASE, batch(device, 3, 401, torch.bfloat16, **sizes))


@pytest.mark.large
def test_more_than_2_to_the_31_elements(triton_backend, device):
    arguments = batch(device, 2**11 + 1, 64, torch.bfloat16, streams=4, width=4096, cached=True)
    assert arguments["x"].numel() > 2**31

    def last_sequence(arguments):
        inputs = [tensor.requires_grad_() for tensor in leaves(CASE, arguments)]
        out, history = (tensor[-1].clone() for tensor in CASE.op(**arguments))
        grads = torch.autograd.grad(out.float().square().sum(), inputs)
        return [out, history], [grad[-1].clone() for grad in grads[:2]] + list(grads[2:])

    small = arguments | {name: arguments[name][-1:].clone() for name in ("x", "kv", "history", "last_document")}
    (outputs, grads), (expected_outputs, expected_grads) = last_sequence(arguments), last_sequence(small)
    assert_same_bits(outputs, expected_outputs)
    for grad, expected in zip(grads, expected_grads, strict=True):
        torch.testing.assert_close(grad, expected, rtol=1e-2, atol=1e-4 * expected.abs().max().item())
