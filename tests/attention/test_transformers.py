"""The layer in place of transformers' own, with its weights."""

import copy

import pytest

import nnkit
from tests.integrations.models import assert_close, deepseek_v4, randomized, tokens, train_step

LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["moe"] * 3,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
    "partial_rotary_factor": 0.5,
}
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}


class InPlace(nnkit.CompressedAttention):
    def forward(self, hidden_states, **_):
        return super().forward(hidden_states), None


@pytest.mark.parametrize("rope", [{}, {"rope_scaling": YARN, "max_position_embeddings": 4096}], ids=["plain", "yarn"])
def test_outputs_and_gradients_match(rope, backend, device):
    theirs = randomized(deepseek_v4(**LAYERS, **copy.deepcopy(rope))).to(device)
    ours, ids = copy.deepcopy(theirs), tokens(device, 1, 27)
    for at, layer in enumerate(ours.model.layers):
        state, layer.self_attn = layer.self_attn.state_dict(), InPlace.from_config(ours.config, at, device=device)
        layer.self_attn.load_state_dict(state)
    assert layer.self_attn.yarn_factor == (16 if rope else 1)
    (output, grads), (expected, expected_grads) = train_step(ours, ids), train_step(theirs, ids)
    assert_close(output.logits, expected.logits)
    # transformers never trains the indexer.
    assert_close({name: grad for name, grad in grads.items() if "indexer" not in name}, expected_grads)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({}, "compress_rates: expected 4"), (LAYERS | {"attention_dropout": 0.1}, "attention_dropout")],
)
def test_a_config_that_the_layer_cannot_follow_is_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        nnkit.CompressedAttention.from_config(deepseek_v4(**settings).config, 1)
