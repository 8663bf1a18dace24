"""nnkit's layers inside a transformers model, which initialises and loads its modules in its own way."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import nnkit
from nnkit._diagnose.accuracy import of_form
from tests.harness import assert_same_bits

transformers = pytest.importorskip("transformers")


def layers():
    return nn.ModuleDict(
        {
            "hash": nnkit.NgramHash(16, 31, pad_id=0, token_map=range(16)),
            "engram": nnkit.Engram(32, 500, conv=True, init="identity"),
            "frozen": nnkit.Engram(32, 500, fp8=True),
            "block": nnkit.MHCBlock(nnkit.MoE(32, 32, 64, 2), 32, init="identity"),
            "hashed": nnkit.Router(32, 64, 2, hash_vocab_size=16),
            "head": nnkit.MHCHead(256),
        }
    )


class Config(transformers.PreTrainedConfig):
    model_type = "with_nnkit"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config, added=None):
        super().__init__(config)
        self.linear, self.added = nn.Linear(4, 4), layers() if added is None else added
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.fill_(3)


class ModelWithTorchInit(Model):
    """Unlike a write to `.data`, this one raises the weight's version, as loading does."""

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.weight, 3)


@pytest.fixture
def poisoned_loading(monkeypatch):
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: empty_like(*args, **kwargs).fill_(77))


def assert_as_reset(added, spared=()):
    found, first, second = added.state_dict(), layers().state_dict(), layers().state_dict()
    for key in found.keys() - spared:
        assert of_form(key, found[key], first[key].shape, first[key].dtype).ok
        if torch.equal(first[key].double(), second[key].double()):
            assert_same_bits(found[key], first[key])
        else:
            assert 0.7 < found[key].double().std() / first[key].double().std() < 1.3, key
    x = torch.randn(3, 4, 32)
    assert torch.equal(added["engram"](x, torch.randint(500, (3, 16))), x)


def test_post_init_leaves_the_layers_as_they_were():
    added = layers()
    added["int4"] = nnkit.Int4Linear.from_linear(nn.Linear(8, 4))
    tensors = {"embed.weight": (9, 4), "wkv.weight": (16, 12), "q_weight": (1, 8), "k_weight": (1, 8)}
    added["loaded"] = nnkit.load_engram({f"layers.1.engram.{k}": torch.randn(v) for k, v in tensors.items()}, 1)
    added["assigned"] = nnkit.MoE(8, 8, 4, 2, device="meta")
    added["assigned"].load_state_dict(nnkit.MoE(8, 8, 4, 2).state_dict(), assign=True)
    before = {key: tensor.clone() for key, tensor in added.state_dict().items()}
    assert (Model(Config(), added).linear.weight == 3).all()
    assert_same_bits(added.state_dict(), before)


@pytest.mark.parametrize("kind", [Model, ModelWithTorchInit])
def test_init_weights_fills_a_model_from_the_meta_device(kind, poisoned_loading):
    with torch.device("meta"):
        model = kind(Config())
    model.to_empty(device="cpu").init_weights()
    assert_as_reset(model.added)


@pytest.mark.parametrize(
    "kept", [(), ("block.base", "block.sublayer.gate.weight", "engram.embed.weight")], ids=["none", "some"]
)
def test_from_pretrained_resets_only_what_the_checkpoint_lacks(kept, tmp_path, poisoned_loading):
    Model(Config()).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    saved = {
        key: value for key, value in load_file(path).items() if key.removeprefix("added.") in kept or "added" not in key
    }
    saved = {key: torch.randn_like(value) for key, value in saved.items()}
    save_file(saved, path, {"format": "pt"})
    model = Model.from_pretrained(tmp_path)
    assert_as_reset(model.added, kept)
    assert_same_bits([model.state_dict()[key] for key in saved], saved)


def test_a_whole_checkpoint_loads_untouched_and_keeps_what_must_be_exact(tmp_path):
    model = Model(Config())
    for param in model.parameters():
        nn.init.normal_(param)
    model.added["block"].sublayer.gate.e_score_correction_bias.fill_(7.001)
    model.save_pretrained(tmp_path)
    assert_same_bits(Model.from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert_same_bits(Model.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict(), model.bfloat16().state_dict())


@pytest.mark.parametrize("route", ["from_pretrained", "in place", "assigned"])
@pytest.mark.parametrize(
    "then", [lambda added: added, copy.deepcopy, nn.Module.double], ids=["as is", "copied", "cast"]
)
def test_loaded_layers_stay_untouched_as_part_of_another_model(route, then, tmp_path):
    source = Model(Config())
    for param in source.parameters():
        nn.init.normal_(param)
    source.added["block"].sublayer.gate.e_score_correction_bias.normal_()
    if route == "from_pretrained":
        source.save_pretrained(tmp_path)
        added = Model.from_pretrained(tmp_path).added
    else:
        with torch.device("meta"):
            added = layers()
        targets = added.to_empty(device="cpu").state_dict() if route == "in place" else {}
        for key, value in source.added.state_dict(keep_vars=True).items():
            path, _, name = key.rpartition(".")
            targets[key].copy_(value.detach()) if targets else setattr(
                added.get_submodule(path), name, copy.deepcopy(value)
            )
    outer = Model(Config(), then(added))
    assert_same_bits(outer.added.state_dict(), then(source.added).state_dict())
