"""The model that holds the layers. Around its own forward, it hashes the tokens and keeps them in the cache."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit.functional.engram.hash import DEAD
from nnkit.integrations.transformers._part import cache_in
from nnkit.integrations.transformers._retrofit import history, state
from nnkit.integrations.transformers._retrofit.layer import Pass
from nnkit.integrations.transformers._retrofit.mixin import Mixin


class _Tokens(NamedTuple):
    """Each is [batch, length]. Padding has the id DEAD."""

    ids: Tensor
    documents: Tensor


class Decoder(Mixin):
    _argument_names: list[str]
    config: Any
    ngram_hash: Any

    @staticmethod
    def _attributes(original: Any) -> dict[str, Any]:
        parameters = list(inspect.signature(original.forward).parameters.values())[1:]
        return {"_argument_names": [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]}

    def forward(self: Any, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
        given = dict(zip(self._argument_names, args, strict=False)) | kwargs
        rows, real, cache = {}, None, cache_in(given)
        if self.ngram_hash is not None:
            tokens = self._tokens(given, 0 if cache is None else history.length(cache))
            rows, real = self._rows(tokens, cache), tokens.ids != DEAD
            history.prepare(cache, tokens.ids, self.ngram_hash.max_ngram - 1)
        retrofit = Pass(self.config.num_hidden_layers, rows, real)
        output = super().forward(*args, **kwargs, return_dict=True, retrofit=retrofit)  # type: ignore[misc]

        if output.last_hidden_state.ndim > 3 and self.config.retrofit["streams"]:
            raise ValueError(f"config: expected the model's layers to be its num_hidden_layers of {retrofit.depth}")
        cache = cache_in(output) if cache is None else cache
        if self.ngram_hash is not None and cache is not None:
            history.record(cache, tokens.ids, tokens.documents, self.ngram_hash.max_ngram - 1)
        if output.get("hidden_states") is not None:
            states = output["hidden_states"]
            output["hidden_states"] = tuple(x.mean(-2) if x is not None and x.ndim > 3 else x for x in states)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _tokens(self, given: dict[str, Any], past: Tensor | int) -> _Tokens:
        ids, mask, positions = (given.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
        if ids is None:
            raise ValueError("input_ids: expected token ids, which Engram hashes, got None")
        check.tensor("input_ids", ids, ("batch", "length"), dtypes=check.INDICES)
        # A hook fetches buffers that are offloaded.
        device = (ids if self.ngram_hash.multipliers.is_meta else self.ngram_hash.multipliers).device
        # The embeddings may have grown since the hash was made.
        ids = ids.to(device, torch.int64) % self.ngram_hash.vocab_size
        slots = past + torch.arange(ids.shape[1], device=device)

        is_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
        if isinstance(mask, Tensor) and is_padding_mask:
            ids = ids.where(mask.to(device)[:, slots.clamp(max=mask.shape[1] - 1)] != 0, DEAD)
        if positions is not None:
            # As in transformers' attention, a document ends where the next position is not one higher.
            return _Tokens(ids, (positions.to(device, torch.int64) - slots).expand_as(ids))
        if (mask is not None and not is_padding_mask) or given.get("cu_seq_lens_q") is not None:
            raise ValueError(
                "position_ids: expected them with a 4-D attention_mask or cu_seq_lens_q, as they tell Engram where "
                "a document starts, got None"
            )
        return _Tokens(ids, torch.zeros_like(ids))

    def _rows(self, tokens: _Tokens, cache: Any) -> dict[int, Tensor]:
        ids, documents = tokens
        if cache is not None and (earlier := history.recall(cache, self.ngram_hash.max_ngram - 1)) is not None:
            ids, documents = (torch.cat(pair, 1) for pair in zip(earlier, tokens, strict=True))
        rows = self.ngram_hash(ids, mask=ids != DEAD, document_ids=documents)[:, :, -tokens.ids.shape[1] :]
        return dict(zip(self.ngram_hash.layers, rows.unbind(), strict=True))

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state.upgrade_first_release(self, state_dict, prefix)
        state.check_additions(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)  # type: ignore[misc]
