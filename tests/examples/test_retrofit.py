"""examples/retrofit.py, on tiny random models."""

import copy
import json
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import nnkit

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import retrofit as example  # noqa: E402
from retrofitting import command_line, sequences  # noqa: E402
from retrofitting.surgery import retrofit  # noqa: E402

WORDS = ["<s>", "é", "É", *(f"w{n}" for n in range(27))]
SMALL = "--steps 3 --seq-len 8 --batch-size 4 --eval-sequences 4 --engram-table-size 50"
SLIDING = {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 3},
    "qwen2": {"use_sliding_window": True, **SLIDING},
    "qwen3": {},
    "phi3": {},
    "olmo2": {},
    "gemma2": {"final_logit_softcapping": 2.0, **SLIDING},
}


def build(kind="llama", **changes):
    sizes = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 16}
    inner = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 32}
    ids = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **sizes | inner | ids | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def build_tokenizer(words=WORDS, marks_start=False):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<s>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if marks_start:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def save(model):
    model.save_pretrained("model")
    build_tokenizer().save_pretrained("model")


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    """Random words of a few, so that there is something to learn and no sequence repeats."""
    monkeypatch.chdir(tmp_path)
    choose = random.Random(0).choices
    text = "".join(" ".join(choose(WORDS[1:8], k=10)) + "\n" for _ in range(60))
    Path("text.txt").write_text(text, encoding="utf-8")
    return text


@pytest.fixture
def run(device, capsys):
    def run(flags="", status=0):
        capsys.readouterr()
        assert example.main(f"--model model --data text.txt --device {device} {SMALL} {flags}".split()) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def refused(run):
    def refused(flags, message):
        out, err = run(flags, status=2)
        (line,) = [line for line in err.splitlines() if line and not line.startswith("Loading weights")]
        assert re.match(f"error: .*{message}", line), line
        assert "Held-out loss" not in out

    return refused


def table(output):
    """[plain, retrofitted] x [before, after]."""
    return [list(map(float, row)) for row in re.findall(r"\| ([\d.]+) \| ([\d.]+) \|", output)]


@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_start_unchanged(kind, device):
    model, ids = build(kind, **FAMILIES[kind]).to(device), torch.randint(32, (2, 8), device=device)
    mask = torch.arange(8, device=device) >= torch.tensor([[0], [2]], device=device)
    expected, pretrained = model(ids, attention_mask=mask.long()).logits, set(model.parameters())
    new = retrofit(model, table_size=50)

    torch.testing.assert_close(model(ids, attention_mask=mask.long()).logits[mask], expected[mask], atol=1e-4, rtol=0)
    assert set(model.parameters()) == pretrained | set(new)
    (stack,) = (module for module in model.modules() if isinstance(module, nnkit.MHCStack))
    assert [type(layer) for layer in stack.layers] == [nnkit.MHCBlock] * 2 + [nnkit.Engram] + [nnkit.MHCBlock] * 2


def test_a_trained_model_is_causal_ignores_padding_generates_and_reloads(device):
    model, fresh, ids = build().to(device), build().to(device), torch.randint(32, (2, 8), device=device)
    for param in retrofit(model, table_size=50):
        torch.nn.init.normal_(param, std=0.3)
    logits = model(ids).logits

    torch.testing.assert_close(model(ids[:, :5]).logits, logits[:, :5], atol=1e-4, rtol=0)
    padded = model(ids, attention_mask=(torch.arange(8, device=device) >= 3).expand(2, -1)).logits
    torch.testing.assert_close(padded[:, 3:], model(ids[:, 3:]).logits, atol=1e-4, rtol=0)
    padding = (torch.arange(8, device=device) >= 3).expand(2, -1)
    torch.testing.assert_close(model.lm_head(model.model(ids, padding).last_hidden_state), padded)
    generated = model.generate(ids[:, :6], max_new_tokens=2, do_sample=False)
    assert torch.equal(generated[:, 6:], model(generated).logits[:, 5:7].argmax(-1))

    retrofit(fresh, table_size=50)
    torch.save(model.state_dict(), "weights.pt")
    fresh.load_state_dict(torch.load("weights.pt", weights_only=True))
    torch.testing.assert_close(copy.deepcopy(fresh)(ids).logits, logits)

    with pytest.raises(ValueError, match="use_cache: expected False"):
        model(ids, use_cache=True)
    with pytest.raises(ValueError, match="input_ids: expected"):
        model(inputs_embeds=model.get_input_embeddings()(ids))
    with pytest.raises(ValueError, match="expected layers like"):
        retrofit(model)


def test_a_model_that_names_a_cache_can_still_be_saved():
    model = build("gemma2")
    model.generation_config.cache_implementation = "hybrid"
    retrofit(model, table_size=50)
    model.save_pretrained("model")


def test_every_parameter_trains_and_the_streams_separate(run, monkeypatch):
    starts = {}

    def watched(model, *args, **kwargs):
        new = retrofit(model, *args, **kwargs)
        starts.update({name: (param, param.detach().clone()) for name, param in model.named_parameters()})
        return new

    monkeypatch.setattr(example, "retrofit", watched)
    save(build())
    output = run("--steps 8 --lr 3e-3").out

    assert len(starts) == 21 + 4 * 3 + 4
    assert [name for name, (param, start) in starts.items() if torch.equal(param, start)] == []
    assert all(float(share) > 0.1 for share in re.search(r"by ([\d.]+)%.* by ([\d.]+)%", output).groups())
    assert "hashes 32 tokens as 29" in output
    assert float(re.search(r"change of a logit: (\S+)", output)[1]) < 1e-4
    plain, retrofitted = table(output)
    assert plain[0] == pytest.approx(retrofitted[0], abs=2e-4)
    assert plain[1] != retrofitted[1]
    assert max(plain[1], retrofitted[1]) < plain[0] - 0.5


def test_the_runs_differ_in_nothing_but_the_new_parameters(run, text):
    """GPT-2 has dropout, which must be the same too."""
    save(model := build("gpt2"))
    Path("text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    plain, retrofitted = table(run("--lr 3e-3 --new-lr 1e-12").out)
    assert plain == pytest.approx(retrofitted, abs=2e-3)
    assert plain[1] < plain[0] - 0.1

    held_out = cut(text).held_out
    assert plain[0] == pytest.approx(model(held_out, labels=held_out).loss.item(), abs=2e-4)


def cut(text, flags="", tokenizer=None):
    tokenizer = tokenizer or build_tokenizer()
    return sequences.Sequences(text, tokenizer, len(tokenizer), command_line.parse(f"{SMALL} {flags}".split()))


def test_held_out_text_is_never_trained_on(monkeypatch):
    words = ["<s>", *map(str, range(1, 9001))]
    text, tokenizer = "\n".join(words[1:]), build_tokenizer(words)
    data = cut(text, "--steps 450 --eval-sequences 1000", tokenizer)
    assert torch.equal(torch.cat([data.training, data.held_out]).flatten(), torch.arange(1, 9001))
    assert len(data.held_out) == 100
    first, second = torch.cat(list(data.batches())).chunk(2)
    assert torch.equal(first.unique(dim=0), data.training)
    assert torch.equal(second.unique(dim=0), data.training)
    assert not torch.equal(first, second)

    repeating = cut("\n".join([*words[1:8551], *words[5:455]]), "--eval-sequences 1000", tokenizer)
    assert torch.equal(repeating.held_out.flatten(), torch.arange(8101, 8551))

    monkeypatch.setattr(sequences, "ENOUGH_CHARACTERS", 1000)
    thinned = cut(text, "--eval-sequences 1", build_tokenizer(words, marks_start=True))
    assert len(thinned.training) < 100
    assert 6000 < thinned.training.max() < thinned.held_out[:, 1:].min()
    assert not thinned.training[:, 0].any()
    assert not thinned.held_out[:, 0].any()


def test_a_tokenizer_without_a_token_map_or_with_spare_tokens():
    assert example.token_map(transformers.ByT5Tokenizer(), 384) is None
    assert example.token_map(build_tokenizer(), 4).tolist() == [0, 1, 1, 2]


def test_what_needs_no_weights_is_refused_before_they_load(refused, text, monkeypatch):
    save(build())
    Path("model/model.safetensors").write_bytes(b"cut off")
    for flags, message in {
        "": "--model: cannot load model",
        "--steps 0": "--steps: expected at least 1",
        "--new-lr nan": "--new-lr: expected a number",
        "--device abacus": "--device: expected a device",
        "--seq-len 17": "--seq-len: expected at most the model's 16 positions",
        "--engram-layer 2": "--engram-layer: expected 0 to 1",
        "--engram-table-size 1000000000": "--engram-table-size: expected at most",
        "--batch-size 66": "the text has 600 tokens.* need 603",
        "--data text.txt": "only repeats the rest",
        "--data absent.txt": "does not exist",
        "--model ./absent": "no such folder",
    }.items():
        refused(flags, message)

    for changes, message in (
        ({"model_type": "t5"}, "expected a causal language model"),
        ({"model_type": "gpt_neox"}, r"gpt_neox is not supported: expected layers like.*GPTNeoXLayer\("),
        ({"quantization_config": {"quant_method": "gptq"}}, "got quantised ones"),
        ({"hidden_act": "unheard of"}, "cannot build a llama"),
        ({"vocab_size": 5}, "past its 5 embeddings"),
    ):
        shutil.copytree("model", "other", dirs_exist_ok=True)
        Path("other/config.json").write_text(json.dumps(json.loads(Path("model/config.json").read_text()) | changes))
        refused("--model other", message)

    monkeypatch.setitem(sys.modules, "transformers", None)
    refused("", "needs transformers")


def test_a_models_own_code_never_runs(refused, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    Path("model").mkdir()
    Path("model/own.py").write_text("open('ran', 'w').close()")
    Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    refused("", "needs code of its own")
    assert not Path("ran").exists()


def test_a_model_out_of_reach(refused, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("--model nobody/nothing", "cannot load nobody/nothing: We couldn't connect")

    def drop(*_, **__):
        # The hub's client is httpx or httpx2, depending on its version.
        raise type("ReadError", (Exception,), {"__module__": "httpx"})("reset by peer")

    monkeypatch.setattr("transformers.configuration_utils.cached_file", drop)
    refused("--model nobody/nothing", "the hub cannot be reached .ReadError: reset by peer")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("granite", {"residual_multiplier": 0.9}, r"do more than x \+ f\(x\)"),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, "calls its layers in an unknown way"),
    ],
)
def test_familiar_names_do_not_pass_for_a_familiar_structure(kind, changes, message, refused):
    save(build(kind, **changes))
    refused("", f"{kind} is not supported: .*{message}")


def test_faults_while_running(refused, run, monkeypatch):
    save(model := build())

    def fail(error):
        def backward(_):
            raise error

        monkeypatch.setattr(torch.Tensor, "backward", backward)

    with monkeypatch.context() as patch:
        losses = example.losses
        patch.setattr(example, "losses", lambda model, batch: losses(model, batch) * torch.nan)
        refused("", "at step 1 the loss is nan.*--lr or --new-lr")
    # More than a 64-bit machine can address.
    with pytest.raises(RuntimeError) as on_a_cpu:
        torch.empty(2**60, dtype=torch.uint8, device="cpu")
    for error in (on_a_cpu.value, torch.OutOfMemoryError()):
        fail(error)
        refused("", "out of memory; lower --batch-size")
    fail(KeyboardInterrupt())
    run(status=130)
    fail(RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="a bug"):
        run()

    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    save(model)
    refused("", "the pretrained model's logits are not finite")
