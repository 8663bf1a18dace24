"""In every family, packed documents stay apart or are refused, and an indexer never stops learning unnoticed."""

import pytest
import torch

import nnkit
from tests.integrations.families import LATENT, pair, step
from tests.integrations.models import assert_close, tiny, tokens, transformers

patch = nnkit.integrations.transformers.patch
READS_BOUNDS = pytest.importorskip("nnkit.integrations.transformers._guards").READS_BOUNDS
POSITIONS, NUMBERS = torch.tensor([[*range(5), *range(7)]]), torch.tensor([[1] * 5 + [2] * 7])
BOUNDS = torch.tensor([0, 5, 12], dtype=torch.int32)
MARKS = [
    {"seq_idx": NUMBERS.int()},
    {"cu_seq_lens_q": BOUNDS},
    {"cu_seq_lens_q": BOUNDS, "position_ids": torch.arange(12)[None]},
    {"attention_mask": NUMBERS, "position_ids": POSITIONS},
    {"position_ids": torch.tensor([[*range(5), *range(9, 16)]])},
]


@pytest.fixture(autouse=True)
def _warn_afresh(monkeypatch):
    monkeypatch.setattr(nnkit.backend, "_warned", set())


def patched(family):
    if family in ("deepseek_v4", "linear_glm5_next"):
        return patch(tiny(family.removeprefix("linear_")))
    return pair(family, "cpu")[0]


@pytest.mark.parametrize("family", ["deepseek_v4", *LATENT])
@torch.no_grad()
def test_any_mark_keeps_documents_apart(family):
    model, ids = patched(family), tokens(batch=1)
    alone = model(input_ids=ids[:, 5:]).logits
    # V4's tokens keep positions that jump, and its entries do not.
    for marks in MARKS[:-1] if family == "deepseek_v4" else MARKS:
        assert_close(model(input_ids=ids, use_cache=False, **marks).logits[:, 5:], alone)


@pytest.mark.parametrize("family", ["linear_glm5_next", "qwen4_exp"])
@torch.no_grad()
def test_linear_attention_refuses_packed_documents(family):
    model, ids = patched(family), tokens(batch=1)
    for marks in [{"position_ids": POSITIONS}, *MARKS]:
        with pytest.raises(ValueError, match=r"linear attention.*its own row"):
            model(input_ids=ids, **marks)
    model(input_ids=ids, position_ids=torch.arange(12)[None])


@torch.no_grad()
def test_the_axes_of_an_image_are_no_documents():
    model, axes = patched("qwen4_exp"), POSITIONS.expand(3, 1, -1)
    for positions in (axes, torch.cat([torch.arange(12).view(1, 1, -1), axes])):
        model(input_ids=tokens(batch=1), position_ids=positions)


@pytest.mark.parametrize("family", LATENT)
@torch.no_grad()
def test_no_cache_mixes_documents(family):
    model, ids = patched(family), tokens(batch=1)
    cache = transformers.DynamicCache(config=model.config)
    model(input_ids=ids, position_ids=POSITIONS, past_key_values=cache)
    with pytest.raises(ValueError, match="filled from packed"):
        model(input_ids=ids[:, :1], past_key_values=cache)
    static = transformers.StaticCache(config=model.config, max_cache_len=30)
    for _ in range(2):
        with pytest.raises(ValueError, match="one document in each row where the cache"):
            model(input_ids=ids, position_ids=POSITIONS, past_key_values=static)
        model(input_ids=ids, past_key_values=static)
        static.reset()


@pytest.mark.skipif(READS_BOUNDS, reason="takes no 4-D mask")
@torch.no_grad()
def test_a_mask_of_ones_own_may_keep_documents_apart():
    model, ids = patched("deepseek_v32"), tokens(batch=1)
    mask = (NUMBERS == NUMBERS.T).tril()[None, None]
    assert_close(model(ids, mask, POSITIONS).logits[:, 5:], model(ids[:, 5:]).logits)


@pytest.mark.parametrize("family", LATENT)
def test_an_indexer_records_its_loss_or_says_that_it_has_none(family):
    model, ids = patched(family), tokens()
    cache, attention = transformers.DynamicCache(config=model.config), model.get_decoder().layers[0].self_attn
    with torch.no_grad():
        model(input_ids=ids, past_key_values=cache)
    assert attention.indexer_loss == 0
    with pytest.warns(RuntimeWarning, match="earlier tokens.*does not learn. Freeze"):
        model.train()(input_ids=ids, past_key_values=cache)
    step(model, ids)
    assert attention.indexer_loss > 0
    attention.dense = True
    with pytest.raises(ValueError, match="only DeepSeek-V4"):
        model(input_ids=ids)


@pytest.mark.filterwarnings("error:Qwen4")
def test_qwen4_asks_for_its_indexer_to_be_frozen():
    model = patched("qwen4_exp")
    with pytest.raises(RuntimeWarning, match=r"indexer gets no gradient.*Freeze"):
        step(model, tokens())
    nnkit.backend._warned.clear()
    torch.nn.ModuleList(each for name, each in model.named_modules() if name.endswith(".indexer")).requires_grad_(False)
    step(model, tokens())
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
