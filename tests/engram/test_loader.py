import pytest
import torch
from safetensors.torch import load, load_file, save, save_file
from torch.nn import functional as F

import nnkit
from tests.harness import assert_same_bits

STREAMS, WIDTH, ROWS, ROW_WIDTH, COLUMNS = 2, 24, 30, 64, 6
PREFIX = "layers.14.engram."


def quantised(rows, columns, block_rows):
    codes = torch.randn(rows, columns).mul(60).to(torch.float8_e4m3fn)
    exponents = torch.randint(-11, -6, (-(-rows // block_rows), columns // 32))
    values = codes.double() * (2.0**exponents)[torch.arange(rows) // block_rows][:, torch.arange(columns) // 32]
    return codes, (2.0**exponents).to(torch.float8_e8m0fnu), values


@pytest.fixture
def checkpoint():
    """Tensors by DeepSeek's names, and the layer that they stand for, in float64."""
    table, wkv = quantised(ROWS, ROW_WIDTH, 1), quantised((STREAMS + 1) * WIDTH, COLUMNS * ROW_WIDTH, 32)
    query, key = torch.randn(2, STREAMS, WIDTH).bfloat16()
    names = ("embed.weight", "embed.scale", "wkv.weight", "wkv.scale", "q_weight", "k_weight")
    tensors = (*table[:2], *wkv[:2], query.clone(), key.clone())

    def layer(x, rows):
        keys, value = F.linear(table[2][rows].flatten(-2), wkv[2]).unflatten(-1, (-1, WIDTH)).split(STREAMS, -2)
        z = (F.rms_norm(x, (WIDTH,)) * query * F.rms_norm(keys, (WIDTH,)) * key).sum(-1)
        return x + (z.abs() / WIDTH**0.5).sqrt().copysign(z).sigmoid().unsqueeze(-1) * value

    return {PREFIX + name: tensor for name, tensor in zip(names, tensors, strict=True)}, layer


@pytest.mark.parametrize("settings", [{}, {"storage": "host"}, {"fp8": False, "sparse": True}], ids=str)
def test_a_loaded_layer_computes_what_the_checkpoint_says(checkpoint, settings, backend, device, tmp_path):
    tensors, reference = checkpoint
    save_file(tensors | {"layers.1.engram.q_weight": torch.ones(1)}, tmp_path / "model.safetensors")
    layer = nnkit.load_engram(
        load_file(tmp_path / "model.safetensors"), 14, device=device, dtype=torch.float32, **settings
    )
    assert (layer.num_rows, layer.heads, layer.row_width, layer.streams) == (ROWS, 2, ROW_WIDTH, STREAMS)
    assert layer.embed.weight.dtype == (torch.float32 if "fp8" in settings else torch.float8_e4m3fn)
    assert layer.embed.weight.requires_grad == ("fp8" in settings)
    x, rows = torch.randn(7, STREAMS, WIDTH), torch.randint(ROWS, (7, COLUMNS))
    y = layer(x.to(device), rows.to(device)).cpu()
    torch.testing.assert_close(y, reference(x.double(), rows).float(), rtol=1e-4, atol=1e-4)


def test_a_loaded_layer_saves_and_loads_like_any_other(checkpoint):
    layer = nnkit.load_engram(checkpoint[0], 14)
    twin = nnkit.Engram(WIDTH, ROWS, max_ngram=4, heads=2, streams=STREAMS, fp8=True, dtype=torch.bfloat16)
    twin.load_state_dict(load(save(layer.state_dict())))
    arguments = torch.randn(3, STREAMS, WIDTH).bfloat16(), torch.randint(ROWS, (3, COLUMNS))
    assert_same_bits(twin(*arguments), layer(*arguments))


def test_weights_that_are_not_quantised_load_too(checkpoint):
    source = nnkit.load_engram(checkpoint[0], 14, fp8=False)
    tensors = {name: value for name, value in checkpoint[0].items() if not name.endswith(".scale")}
    tensors |= {PREFIX + name: source.state_dict()[name] for name in ("embed.weight", "wkv.weight")}
    assert_same_bits(nnkit.load_engram(tensors, 14).state_dict(), source.state_dict())
    with pytest.raises(TypeError, match=r"embed\.weight: expected torch.float8_e4m3fn with fp8=True"):
        nnkit.load_engram(tensors, 14, fp8=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("embed.scale", None, "expected layers.14.engram.embed.scale, got only"),
        ("embed.scale", lambda scale: scale[1:], r"embed.scale: expected shape \[30, 2\]"),
        ("embed.weight", torch.Tensor.float, "embed.weight: expected dtype torch.float8_e4m3fn"),
        ("wkv.scale", torch.Tensor.float, "wkv.scale: expected dtype"),
        ("k_weight", torch.t, r"k_weight: expected shape \[2, 24\]"),
    ],
)
def test_a_faulty_tensor_is_named(checkpoint, name, change, message):
    tensors = checkpoint[0]
    original = tensors.pop(PREFIX + name)
    with pytest.raises((ValueError, TypeError), match=message):
        nnkit.load_engram(tensors | ({PREFIX + name: change(original)} if change else {}), 14)


def test_a_wrong_layer_or_ngram_is_refused(checkpoint):
    with pytest.raises(ValueError, match=r"expected layers\.1\.engram\.q_weight, got only layers\.14"):
        nnkit.load_engram(checkpoint[0], 1)
    with pytest.raises(ValueError, match="256 inputs, got 384"):
        nnkit.load_engram(checkpoint[0], 14, max_ngram=5)
