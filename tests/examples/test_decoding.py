"""The example's model with a cache, as one compiled graph, and as one CUDA graph."""

import dataclasses

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile

import nnkit
from tests.examples import runs as example_runs
from tests.examples.runs import PRESETS, forbidden_syncs, train_tiny

shrink = example_runs.shrink
Decoder = train_tiny.Decoder
SEQ_LEN = 8


@pytest.fixture
def build(shrink, device):
    def build(**changes):
        shrink(seq_len=SEQ_LEN, **changes)
        with device:
            model = train_tiny.Transformer(PRESETS["tiny"].settings)
        # At their first scale the queries and keys are too small for a wrong position to show.
        for name, param in model.named_parameters():
            if name.endswith(("qkv.weight", "out.weight")):
                param.data *= 8
        return model

    return build


@pytest.mark.parametrize(
    "changes", [{}, {"mhc": False}, {"engram": False, "moe": False}, {"host_tables": True}], ids=str
)
@torch.no_grad()
def test_cached_logits_equal_those_of_one_pass(build, device, changes):
    model, tokens = build(**changes), torch.randint(256, (2, SEQ_LEN), device=device)
    cache = model.new_cache(2)
    pieces = [model(piece, cache) for piece in tokens.split([3, 1, 1, 2, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prompt_length", [1, SEQ_LEN + 2])
@torch.no_grad()
def test_a_full_window_starts_again_from_its_later_half(build, device, prompt_length):
    model, prompt = build(), torch.randint(256, (2, prompt_length), device=device)
    generated = Decoder(model, nnkit.TopKSampler(temperature=0), batch_size=2).generate(prompt, 14)
    context = prompt[:, -SEQ_LEN:]
    for token in generated.unbind(1):
        context = context if context.shape[1] <= SEQ_LEN else context[:, -SEQ_LEN // 2 :]
        assert torch.equal(token, model(context)[:, -1].argmax(-1))
        context = torch.cat([context, token.unsqueeze(1)], dim=1)
    assert generated.shape == (2, 14)


def test_each_step_draws_afresh_and_the_seed_decides(build, device):
    model, prompt = build(layers=1, engram=False, mhc=False), torch.zeros(1, 1, dtype=torch.int64, device=device)
    model.lm_head.weight.data.zero_()
    first, again, other = (
        Decoder(model, nnkit.TopKSampler(None), seed=seed).generate(prompt, 20)[0].tolist() for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) > 15


def test_a_context_that_does_not_fit_is_refused(build, device):
    decoder = Decoder(build(), nnkit.TopKSampler())
    for shape in ((1, 0), (1, SEQ_LEN + 1), (2, 1)):
        with pytest.raises(ValueError, match=r"context: expected shape \[1, 1 to 8\]"):
            decoder.start(torch.zeros(shape, dtype=torch.int64, device=device))


@pytest.fixture
def one_layer(build):
    model = build(layers=1, engram_layers=(0,))
    # One round keeps the definition's graph, and the interpreter's work, small.
    for block in model.stack.layers[1:]:
        block.sinkhorn_iters = 1
    torch.compiler.reset()
    return model


# test_train_tiny.py compiles the eager backend's training.
def test_training_on_the_kernels_compiles_as_one_graph(one_layer, device, triton_backend):
    tokens, counter = torch.randint(256, (1, 2), device=device), CompileCounterWithBackend("aot_eager")

    def results(module):
        logits = module(tokens)
        return logits.detach(), torch.autograd.grad(logits.square().sum(), list(one_layer.parameters()))

    with nnkit.use_backend("eager"):
        expected = results(one_layer)
    compiled = torch.compile(one_layer, fullgraph=True, backend=counter)
    torch.testing.assert_close(results(compiled), expected, rtol=1e-3, atol=1e-3)
    assert counter.frame_count == 1


def test_a_decoding_step_compiles_as_one_graph_for_every_position(one_layer, device, backend):
    decoder, counter = Decoder(one_layer, nnkit.TopKSampler(10)), CompileCounterWithBackend("aot_eager")
    decoder.start(torch.randint(256, (1, 1), device=device))
    step = torch.compile(decoder.step, fullgraph=True, backend=counter)
    logits = torch.stack([step(), step()], dim=1)
    assert counter.frame_count == 1
    assert decoder.cache.position.item() == decoder.draws.item() == 2
    with nnkit.use_backend("eager"):
        torch.testing.assert_close(logits, one_layer(decoder.window[:, :2]), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_a_token_is_one_graph_launch_and_no_wait(build, device, backend):
    model, prompt = build(dtype="bfloat16"), torch.randint(256, (2, 3), device=device)
    settings = PRESETS["tiny"].settings
    assert "--host-tables" in train_tiny.graphs.why_not(dataclasses.replace(settings, host_tables=True), device)
    if train_tiny.graphs.why_not(settings, device):
        assert backend == "eager"
        pytest.skip("on this GPU the eager experts read their loads on the host")
    plain, graphed = (Decoder(model, nnkit.TopKSampler(10), 2, seed=5, graph=graph) for graph in (False, True))

    for decoder in (plain, graphed):
        decoder.start(prompt)
    for _ in range(4):
        torch.testing.assert_close(graphed.step(), plain.step())
    with forbidden_syncs():
        tokens = graphed.generate(prompt, 30)
    assert torch.equal(tokens, plain.generate(prompt, 30))
    assert graphed.draws.tolist() == [34, 34]

    graphed.start(prompt)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler, forbidden_syncs():
        for _ in range(5):
            graphed.step()
    calls = [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU]
    assert sum(name.startswith("cudaGraphLaunch") for name in calls) == 5
    # Before a replay, torch itself may fill in its generator's state.
    assert {name for name in calls if name.startswith("aten::")} <= {"aten::fill_"}
    assert sum("LaunchKernel" in name for name in calls) <= calls.count("aten::fill_")
