"""Int4Linear, the conversion of models, and the perplexity example."""

import copy
import re
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import nnkit
from nnkit import Int4Linear, convert_to_int4
from nnkit.modules import int4_linear as module
from tests.harness import assert_same_bits, dissimilarity


def dequantized(layer):
    codes = nnkit.ops.unpack_int4(layer.packed_weight)[:, : layer.in_features]
    return codes * layer.scales.T.repeat_interleave(layer.group_size or layer.in_features, 1)[:, : layer.in_features]


def converted_names(model):
    return [name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, Int4Linear)]


@pytest.mark.parametrize(("width", "group_size"), [(1, None), (65, None), (7, 32), (65, 32), (128, 32), (256, 128)])
def test_it_stays_close_to_its_linear_layer(width, group_size, backend, device):
    linear, x = nn.Linear(width, 24, device=device), torch.randn(2, 3, width, device=device)
    nn.init.normal_(linear.weight)
    layer = Int4Linear.from_linear(linear, group_size=group_size)
    assert dissimilarity(layer(x), linear(x)) < 1e-2
    assert dissimilarity(layer(x), x @ dequantized(layer).T + linear.bias) < 1e-4


def test_rounding_beats_scaling_by_the_largest_weight(monkeypatch):
    linear = nn.Linear(512, 9)
    weight = nn.init.normal_(linear.weight).detach()
    layer, step = Int4Linear.from_linear(linear, group_size=None), weight.abs().amax(1, keepdim=True) / 7
    assert (dequantized(layer) - weight).square().sum() < 0.75 * (
        (weight / step).round() * step - weight
    ).square().sum()
    monkeypatch.setattr(module, "_PIECE", 1024)
    assert_same_bits(Int4Linear.from_linear(linear, group_size=None).state_dict(), layer.state_dict())


@pytest.mark.parametrize("lowest", [-7, -8])
def test_weights_that_fit_are_kept(lowest):
    linear, codes = nn.Linear(64, 5, bias=False), torch.randint(lowest, 8, (5, 64))
    codes[:, ::32] = lowest
    linear.weight.data = codes * torch.tensor([[1], [0], [2.0**-100], [2.0**100], [-0.25]])
    assert_same_bits(dequantized(Int4Linear.from_linear(linear, group_size=32)), linear.weight.detach())


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_are_refused(name, value):
    linear = nn.Linear(4, 4)
    getattr(linear, name).data[-1] = value
    with pytest.raises(ValueError, match=f"linear.{name}: expected finite values, got {value}"):
        Int4Linear.from_linear(linear)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("group_size", size) for size in (0, 16, 96, 256, True)),
        *(("activation_bits", 16), ("in_features", 2**21 + 1), ("out_features", 0), ("dtype", torch.int8)),
    ],
)
def test_faulty_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected.*got"):
        Int4Linear(**{"in_features": 384, "out_features": 4, name: value})


def test_an_input_of_another_width_is_refused():
    with pytest.raises(ValueError, match=r"x: expected shape \[..., 7\]"):
        Int4Linear(7, 4)(torch.ones(8))


def test_the_state_dict():
    state = Int4Linear.from_linear(nn.Linear(256, 6, dtype=torch.bfloat16), group_size=128).state_dict()
    assert {key: (*tensor.shape, tensor.dtype) for key, tensor in state.items()} == {
        "packed_weight": (6, 128, torch.uint8),
        "scales": (2, 6, torch.float32),
        "bias": (6, torch.bfloat16),
        "settings": (2, torch.int64),
    }
    assert state["settings"].tolist() == [256, 128]


@pytest.mark.parametrize("other", [{"in_features": 63}, {"group_size": 64}, {}], ids=str)
def test_another_layers_state_is_refused_whole(other):
    layer, state = Int4Linear(64, 4), Int4Linear(**{"in_features": 64, "out_features": 4} | other).state_dict()
    if not other:
        state["packed_weight"] = state["packed_weight"].float()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=f"{'settings' if other else 'packed_weight'}: expected .* got"):
        layer.load_state_dict(state, strict=False)
    assert_same_bits(layer.state_dict(), before)


def test_groups_are_the_default_and_confine_an_outlier():
    model = nn.Sequential(nn.Linear(100, 8, bias=False))
    weight = nn.init.normal_(model[0].weight).detach()
    weight[:, 0] = 100
    layer = convert_to_int4(model)[0]
    assert layer.group_size == Int4Linear(100, 8).group_size == 32
    assert dissimilarity(dequantized(layer)[:, 32:], weight[:, 32:]) < 0.005


@pytest.mark.parametrize("assign", [False, True])
def test_a_default_layer_loads_a_per_channel_state(assign, backend, device):
    saved, x = Int4Linear(100, 4, group_size=None, device=device), torch.randn(3, 100, device=device)
    layer = Int4Linear(100, 4, device="meta" if assign else device)
    layer.load_state_dict(saved.state_dict(), assign=assign)
    assert_same_bits([layer(x), layer.state_dict()], [saved(x), saved.state_dict()])
    with pytest.raises(RuntimeError, match="settings: expected"):
        Int4Linear(128, 4, group_size=64).load_state_dict(Int4Linear(128, 4, group_size=None).state_dict())


def test_a_model_converted_on_meta_loads_a_state_dict(device):
    source, target = (convert_to_int4(nn.Sequential(nn.Linear(8, 3, device=each))) for each in (device, "meta"))
    assert target(torch.empty(2, 8, device="meta")).shape == (2, 3)
    target.load_state_dict(source.state_dict(), assign=True)
    x = torch.randn(2, 8, device=device)
    assert_same_bits(target.to(device)(x), source(x))
    assert target[0].weight.device == device


def test_it_follows_autocast(backend, device):
    layer, x = Int4Linear(96, 24, device=device), torch.randn(3, 96, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x)
    assert_same_bits(out, layer(x.bfloat16()))


@pytest.mark.parametrize("compiled", [False, True])
def test_forward_works_with_gradients_on_and_backward_raises(compiled, backend, device):
    layer, x = Int4Linear(96, 24, device=device), torch.randn(3, 96, device=device, requires_grad=True)
    torch.compiler.reset()
    out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert_same_bits(out.detach(), layer(x.detach()))
    with pytest.raises(RuntimeError, match="Int4Linear is for inference"):
        (out.sum() + x.sum()).backward()


def test_there_is_no_forward_derivative():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        Int4Linear(4, 4)(torch.autograd.forward_ad.make_dual(torch.ones(4), torch.ones(4)))


def test_weight_has_a_dtype_and_no_values():
    layer = Int4Linear(4, 4, bias=False).half()
    assert layer.weight.dtype == torch.float16 and "float16" in repr(layer.weight)
    for use in (lambda weight: weight.shape, nn.init.normal_, lambda weight: torch.ones(4) @ weight):
        with pytest.raises(RuntimeError, match="has only a dtype and a device"):
            use(layer.weight)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(4)).dtype == torch.float16


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_is_converted():
    names = ("plain", "shared", "head", "hooked", "patched", "kept")
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
    model.update({"embed": nn.Embedding(4, 4), "own": Doubled(4, 4), "attention": nn.MultiheadAttention(4, 1)})
    model.update({"again": nn.Sequential(model.shared), "skipped": nn.Sequential(nn.Linear(4, 4), model.kept)})
    model.head.weight, model.patched.forward = model.embed.weight, torch.relu
    model.hooked.register_forward_hook(lambda *_: None)
    assert convert_to_int4(model.eval(), activation_bits=4, skip=iter(["skipped"])) is model
    assert converted_names(model) == ["plain", "shared", "again.0"]
    assert model.shared is model.again[0] and model.plain.activation_bits == 4 and not model.plain.training
    with pytest.warns(UserWarning, match="found no plain nn.Linear"):
        convert_to_int4(model, skip=["skipped"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 64}, "group_size: expected a divisor of the 32 input features, got 64, in the layer '1'"),
        ({"skip": ["2"]}, "skip: expected names .* got '2'"),
        ({"skip": "1"}, "skip: expected a list"),
        ({"activation_bits": 3}, "activation_bits: expected one of 8, 4, got 3$"),
    ],
)
def test_an_error_converts_nothing(settings, message):
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 4))
    with pytest.raises((TypeError, ValueError), match=message):
        convert_to_int4(model, **settings)
    assert not converted_names(model)


def test_a_bare_layer_is_refused():
    with pytest.raises(TypeError, match=r"use Int4Linear\.from_linear"):
        convert_to_int4(nn.Linear(4, 4))


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 1), (torch.randn(1, 3, 16), None, torch.zeros(1, 3, dtype=torch.bool))


def engram():
    model = nnkit.Engram(8, 31, heads=1, row_width=32, fp8=True)
    return model, (torch.randn(2, 3, 4, 8), torch.randint(31, (2, 3, 2)))


def t5():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=9, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config), (torch.randint(9, (1, 5)),)


@pytest.mark.parametrize("build", [encoder, engram, t5])
@torch.no_grad()
def test_models_that_look_at_a_layers_weight(build):
    model, arguments = build()
    before = model.eval()(*arguments)[0]
    assert 0 < dissimilarity(convert_to_int4(model)(*arguments)[0], before) < 2e-2


def test_a_converted_transformers_model_is_saved_and_loaded(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, tie_word_embeddings=True, **sizes)
    saved, loaded = (convert_to_int4(transformers.AutoModelForCausalLM.from_config(config)) for _ in range(2))
    safetensors.torch.save_model(saved, tmp_path / "int4.safetensors")
    safetensors.torch.load_model(loaded, tmp_path / "int4.safetensors")
    ids = torch.arange(9)[None]
    assert torch.equal(loaded(ids).logits, saved(ids).logits)


@pytest.mark.parametrize("part", ["", "model.layers.0.mlp"])
@pytest.mark.parametrize("given", [False, True])
def test_save_pretrained_refuses_a_converted_model(part, given, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    model.save_pretrained(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    convert_to_int4(model.get_submodule(part))
    with pytest.raises(TypeError, match=r"from_pretrained cannot read an Int4Linear.*save_model"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict() if given else None)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_a_loaded_layer_keeps_its_activation_bits_and_takes_the_states_dtype():
    layer = Int4Linear(64, 8, activation_bits=4, device="meta")
    layer.load_state_dict(Int4Linear(64, 8, dtype=torch.bfloat16).state_dict(), assign=True)
    assert (layer.activation_bits, f"{layer.weight}") == (4, "<no values: dtype=torch.bfloat16, device=cpu>")
    with pytest.raises(RuntimeError, match=r"The layer is Int4Linear\(in_features=64"):
        torch.cat([layer.weight])


def test_the_perplexity_example(tmp_path, monkeypatch, capsys):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "examples"), *sys.path])
    from int4_perplexity import main

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("abcdé")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=5, initializer_range=0.3, **sizes))
    model.save_pretrained(tmp_path)
    text = tmp_path / "text.txt"
    text.write_text("a b c d é " * 4, encoding="utf-8")
    command = ["--model", str(tmp_path), "--data", str(text)]

    assert main(command) == 0
    figures = [float(figure) for figure in re.findall(r"\| ([\d.]+) \|$", capsys.readouterr().out, re.MULTILINE)]
    ids = torch.arange(20)[None] % 5
    assert figures[0] == pytest.approx(model(ids, labels=ids).loss.exp().item(), abs=0.01)
    assert len(figures) == len(set(figures)) == 5

    assert main([*command, "--group-sizes", "64"]) == 2
    assert "error: --group-sizes: expected a divisor" in capsys.readouterr().err
    for weights, reason in ((convert_to_int4(model).state_dict(), "lacks"), (None, "cannot load")):
        (tmp_path / "model.safetensors").write_bytes(safetensors.torch.save(weights) if weights else b"cut off")
        assert main(command) == 2
        assert reason in capsys.readouterr().err
    assert main(["--model", str(tmp_path / "absent"), "--data", str(text)]) == 2
    assert "no such folder" in capsys.readouterr().err
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=3, **sizes)).save_pretrained(tmp_path)
    assert main(command) == 2
    assert "past its 3 embeddings" in capsys.readouterr().err
    text.write_text("a")
    assert main(command) == 2
    assert "error: --data: expected a text of at least 2 tokens" in capsys.readouterr().err
