"""A retrofitted model comes back whole from its files, or else not at all."""

import json
from pathlib import Path

import pytest
import torch

from tests.harness import assert_same_bits
from tests.integrations.retrofit.models import (
    FAMILIES,
    PARTS,
    SMALL,
    additions,
    assert_close,
    build,
    retrofit,
    tokens,
    trained,
    transformers,
)
from tests.test_backend import run_python

load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize(
    ("kind", "parts"), [*((kind, "both") for kind in FAMILIES), *(("llama", p) for p in PARTS)][1:]
)
def test_it_round_trips(kind, parts, tmp_path):
    model, ids = trained(kind, **PARTS[parts]), tokens()
    model.save_pretrained(tmp_path / "first")
    loaded, report = load(tmp_path / "first", output_loading_info=True)
    assert not any(report.values())
    assert type(loaded) is type(model) and loaded.config.model_type == kind and loaded.config.use_cache is True
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    is_tied = loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight
    assert is_tied == (kind in ("gpt2", "qwen3", "gemma2"))

    loaded.save_pretrained(tmp_path / "second")
    first, second = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("first", "second"))
    assert first == second
    assert_same_bits(type(model).from_pretrained(tmp_path / "second").state_dict(), model.state_dict())
    with pytest.raises(Exception, match=r"needs `import nnkit\.integrations\.transformers`"):
        type(build(kind)).from_pretrained(tmp_path / "first")


def test_a_16_bit_load_keeps_the_mixing_exact(tmp_path):
    model = trained(**PARTS["two Engrams"])
    model.save_pretrained(tmp_path, max_shard_size=50_000)
    loaded = load(tmp_path, dtype=torch.bfloat16, attn_implementation="eager")
    assert loaded.dtype == torch.bfloat16 and loaded.config._attn_implementation == "eager"
    assert_same_bits(loaded.state_dict(), model.bfloat16().state_dict())


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_it_loads_with_offloading(offload_buffers, tmp_path):
    model, ids = trained(), tokens()
    model.save_pretrained(tmp_path)
    offloading = {"offload_folder": tmp_path / "offloaded", "offload_buffers": offload_buffers}
    places = {
        f"model.{name}": "disk" if name in ("layers", "ngram_hash") else "cpu"
        for name, _ in model.model.named_children()
    }
    loaded = load(tmp_path, device_map=places | {"lm_head": "cpu"}, **offloading)
    assert all(each.is_meta for each in additions(loaded).values())
    assert_close(loaded(ids).logits, model(ids).logits)


def test_the_files_do_not_point_to_the_familys_remote_code(tmp_path):
    model = trained()
    model.config.auto_map = {"AutoModelForCausalLM": "modeling.Plain"}
    model.save_pretrained(tmp_path)
    assert "auto_map" not in json.loads((tmp_path / "config.json").read_text())


def test_a_fresh_process_needs_the_import(tmp_path):
    model, ids = trained(), tokens()
    model.save_pretrained(tmp_path)
    torch.save((model, ids, model(ids).logits), tmp_path / "pickle.pt")
    code = f"""
import torch, transformers
load = lambda: transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
try:
    load()
except ValueError as error:
    print(error)
import nnkit.integrations.transformers
nnkit.set_backend("eager")
loaded = load()
pickled, ids, logits = torch.load({str(tmp_path / "pickle.pt")!r}, weights_only=False)
for model in (loaded, pickled):
    torch.testing.assert_close(model(ids).logits, logits)
print("loaded")
"""
    printed = run_python(code).stdout
    assert "model type `nnkit.integrations.transformers.retrofit`" in printed and printed.endswith("loaded\n")


def test_other_classes_and_other_files_are_refused(tmp_path):
    model = trained()
    model.save_pretrained(tmp_path / "retrofitted")
    build().save_pretrained(tmp_path / "plain")
    for other in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        with pytest.raises(ValueError, match="Unrecognized configuration class"):
            other.from_pretrained(tmp_path / "retrofitted")
    with pytest.raises(ValueError, match="config: expected a retrofitted model's"):
        type(model).from_pretrained(tmp_path / "plain")
    assert type(load(tmp_path / "plain")) is transformers.LlamaForCausalLM


def test_a_model_from_the_config_or_the_meta_device_starts_as_the_identity():
    with torch.device("meta"):
        outline = retrofit(build(), **SMALL)
    made = transformers.AutoModelForCausalLM.from_config(outline.config)
    outline.to_empty(device="cpu").init_weights()
    plain, ids = build(), tokens()
    for model in (made, outline):
        model.model.rotary_emb = plain.model.rotary_emb
        assert set(model.load_state_dict(plain.state_dict(), strict=False).missing_keys) > set(additions(model))
        assert_close(model(ids).logits, plain(ids).logits)


def test_a_state_with_other_additions_is_refused_even_if_not_strict():
    model = trained()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    with pytest.raises(ValueError, match="retrofitted with the same settings"):
        model.load_state_dict(trained(engram_layers=(0,)).state_dict(), strict=False)
    assert_same_bits(model.state_dict(), before)


def test_a_state_brings_its_token_map_or_the_lack_of_one():
    ids, merged = tokens(), torch.arange(32) // 2
    for saved, own in [(None, merged), (merged, None)]:
        source, model = trained(token_map=saved), trained(token_map=own)
        model.load_state_dict(source.state_dict())
        assert torch.equal(model(ids).logits, source(ids).logits)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_state_dict_of_the_first_release_loads(kind):
    """The file holds states and logits from version 0.1.0's examples/retrofitting/surgery.py."""
    saved = torch.load(Path(__file__).with_name("first_release.pt"), weights_only=True)[kind]
    model = retrofit(build(kind, **saved["config"]), **saved["settings"])
    model.load_state_dict(saved["state"])
    assert_close(model(saved["ids"]).logits, saved["logits"])
