"""A retrofitted model under Trainer and PEFT."""

import contextlib

import pytest
import torch

import nnkit
from tests.harness import assert_same_bits
from tests.integrations.retrofit.models import (
    PARTS,
    SMALL,
    additions,
    assert_close,
    build,
    retrofit,
    tokens,
    transformers,
)
from tests.integrations.test_trainer import logged, new_trainer, run

peft = pytest.importorskip("peft")
load = transformers.AutoModelForCausalLM.from_pretrained
ROWS = (torch.arange(8) + 5 * torch.arange(32).unsqueeze(1)) % 32


def where_transformers_can():
    """Around its own loading of an adapter."""
    is_old = transformers.__version__.startswith("5.17.")
    return pytest.raises(ValueError, match="loads no modules_to_save") if is_old else contextlib.nullcontext()


def lora(**settings):
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings)


@pytest.mark.usefixtures("fresh_libraries")
@pytest.mark.parametrize("how", ["whole", "sparse", "adapter"])
def test_trainer_trains_the_additions_and_resumes(how, tmp_path):
    def trainer(folder):
        torch.manual_seed(0)
        model = retrofit(build(tie_word_embeddings=True), sparse=how == "sparse", **SMALL)
        model = peft.get_peft_model(model, lora()) if how == "adapter" else model
        saving = {"save_strategy": "steps", "save_steps": 3, "use_cpu": True, "gradient_checkpointing": True}
        data = [{"input_ids": ids, "labels": ids} for ids in ROWS]
        return new_trainer(model, tmp_path / folder, data=data, max_steps=4, **saving)

    whole = trainer("whole")
    starts = {name: each.clone() for name, each in additions(whole.model).items() if each.requires_grad}
    expected = run(whole)
    assert len(starts) == 4 * 3 + 4 and not any(torch.equal(expected[name], each) for name, each in starts.items())
    assert logged(whole, "loss")[-1] < logged(whole, "loss")[0]
    assert_same_bits(run(trainer("resumed"), resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3")), expected)
    if how != "adapter":
        assert_same_bits(load(tmp_path / "whole/checkpoint-4").state_dict(), expected)


def train(model):
    optimizer = nnkit.HybridOptimizer(model, 1e-2)
    for ids in ROWS.split(16):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("targets", [None, "all-linear"])
@pytest.mark.parametrize("through", ["get_peft_model", "add_adapter"])
def test_an_adapter_holds_the_additions(through, targets, tmp_path):
    def base(**changes):
        return retrofit(load(tmp_path / "plain"), **SMALL | PARTS["two Engrams"] | changes)

    build().save_pretrained(tmp_path / "plain")
    model, ids, config = base(), tokens(), lora(target_modules=targets)
    start = model(ids).logits
    if through == "add_adapter":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    trainable = {name for name, each in additions(model).items() if each.requires_grad}
    assert len(trainable) == 4 * 3 + 2 * 4 and all("modules_to_save" in name for name in trainable)
    train(model)
    expected = model(ids).logits
    model.save_pretrained(tmp_path / "adapter")

    # The map comes with the adapter.
    loaded = peft.PeftModel.from_pretrained(base(token_map=None), tmp_path / "adapter")
    assert_close(loaded(ids).logits, expected)
    with loaded.disable_adapter():
        assert_close(loaded(ids).logits, start)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(load(tmp_path / "merged")(ids).logits, expected)
    direct = base()
    with where_transformers_can():
        direct.load_adapter(tmp_path / "adapter")
        assert_close(direct(ids).logits, expected)

    other = base(engram_layers=())
    with pytest.raises(ValueError, match="adapter: expected one that loads whole"):
        other.load_adapter(tmp_path / "adapter")
    assert_close(other(ids).logits, start)
    with pytest.raises(ValueError, match="retrofitted with the same settings"):
        peft.PeftModel.from_pretrained(base(engram_layers=(1,)), tmp_path / "adapter")
    # Older versions ignore this argument.
    if tuple(map(int, peft.__version__.split(".")[:2])) >= (0, 22):
        with pytest.raises(Exception, match=r"unexpected adapter keys.*\.(mhc|engram)\."):
            peft.PeftModel.from_pretrained(load(tmp_path / "plain"), tmp_path / "adapter", strict_adapter_check="error")
    with pytest.raises((OSError, ValueError), match=r"retrofit\("):
        load(tmp_path / "adapter")


def test_on_a_16_bit_base_small_steps_reach_every_addition_and_load_exactly(tmp_path):
    def base():
        torch.manual_seed(0)
        return retrofit(build().bfloat16(), **SMALL)

    def trained_copies(model):
        return {name: each.clone() for name, each in additions(model).items() if "modules_to_save" in name}

    # The name is also that of PEFT's loader, for which the additions wait.
    def from_pretrained():
        return peft.get_peft_model(base(), lora())

    model = from_pretrained()
    before, optimizer = trained_copies(model), torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0)
    for ids in ROWS.split(16):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    after = trained_copies(model)
    assert len(after) == 4 * 3 + 4 and not any(torch.equal(each, before[name]) for name, each in after.items())
    model.save_pretrained(tmp_path)
    for is_trainable in (False, True):
        assert_same_bits(
            trained_copies(peft.PeftModel.from_pretrained(base(), tmp_path, is_trainable=is_trainable)), after
        )


def test_an_adapter_of_a_saved_model_loads_by_its_folder(tmp_path):
    retrofit(build(), **SMALL).save_pretrained(tmp_path / "base")
    model, ids = peft.get_peft_model(load(tmp_path / "base"), lora()), tokens()
    train(model)
    model.save_pretrained(tmp_path / "adapter")
    folder, expected = str(tmp_path / "adapter"), model(ids).logits
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits, expected)
    with where_transformers_can():
        assert_close(load(folder)(ids).logits, expected)


def test_the_plain_models_adapter_loads_but_must_come_second(tmp_path):
    build().save_pretrained(tmp_path / "plain")
    adapted, ids = peft.get_peft_model(load(tmp_path / "plain"), lora(init_lora_weights=False)), tokens()
    adapted.save_pretrained(tmp_path / "adapter")
    for each in (adapted, adapted.get_base_model()):
        with pytest.raises(ValueError, match="model: expected one without adapters"):
            retrofit(each)
    for is_trainable in (False, True):
        base = retrofit(load(tmp_path / "plain"), **SMALL)
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=is_trainable)
        direct = retrofit(load(tmp_path / "plain"), **SMALL)
        direct.load_adapter(tmp_path / "adapter", is_trainable=is_trainable)
        for model in (loaded, direct):
            assert_close(model(ids).logits, adapted(ids).logits)
            assert sum(each.requires_grad for each in additions(model).values()) == is_trainable * (4 * 3 + 4)
