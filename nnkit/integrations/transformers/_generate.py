"""transformers' `generate`, with TopKSampler in place of its warpers, softmax and multinomial."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from nnkit import _checks as check
from nnkit.modules.sampler import Draw, TopKSampler

# In the order in which both libraries apply them.
_WARPERS = {
    "temperature": generation.TemperatureLogitsWarper,
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
}


class _Drawer:
    """The last logits processor. It leaves only the drawn token, for a greedy loop to take."""

    def __init__(self, processors: list[Any], samples: bool, seeds: Tensor | None, top_logprobs: int | None) -> None:
        self.processors = generation.LogitsProcessorList(processors)
        settings: dict[str, Any] = {"top_k": None, "temperature": float(samples)}
        for name, kind in reversed(_WARPERS.items()):
            last = self.processors[-1] if samples and self.processors else None
            if type(last) is kind and getattr(last, "min_tokens_to_keep", 1) == 1:
                settings[name] = getattr(self.processors.pop(), name)
        self.sampler, self.seeds, self.top_logprobs = TopKSampler(**settings), seeds, top_logprobs
        self.steps, self.draws = 0, list[Draw]()

    def __call__(self, input_ids: Any, logits: Any) -> Tensor:
        positions = input_ids.new_full((len(input_ids),), self.steps)
        # Seeds keep a greedy draw from using up torch's random numbers.
        keys = greedy = {"seeds": positions, "positions": positions}
        if self.seeds is not None:
            keys = greedy | {"seeds": self.seeds.to(logits.device)}
        elif self.sampler.temperature:
            keys = {}
        self.steps += 1
        # A penalty or a ban changes the logits, and the model's own log-probabilities come before it.
        own = logits.log_softmax(-1) if self.processors and self.top_logprobs is not None else None
        scores = self.processors(input_ids, logits)
        ids = drawn = self.sampler(scores, **keys, top_logprobs=self.top_logprobs)
        if isinstance(drawn, Draw):
            ids = drawn.ids
            if own is not None:
                best = TopKSampler(None, temperature=0)(own, **greedy, top_logprobs=self.top_logprobs)
                drawn = Draw(ids, drawn.logprobs, own.gather(-1, ids[:, None])[:, 0], *best[3:])
            self.draws.append(drawn)
        return torch.full_like(scores, -math.inf).scatter_(-1, ids[:, None], 0)


class _Stops(generation.StoppingCriteriaList):
    """Remembers which rows each step stopped."""

    def __init__(self, criteria: list[Any]) -> None:
        super().__init__(criteria)
        self.stopped: list[Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.stopped.append(super().__call__(*args, **kwargs))
        return self.stopped[-1]


def _stacked(draws: list[Draw], stopped: list[Tensor], new_ids: Tensor) -> Draw:
    """The loop may have run a step further than it kept."""
    steps = new_ids.shape[1]
    _, *fields = (torch.stack(each[:steps], 1) for each in zip(*draws, strict=True))
    stops = torch.stack(stopped[:steps], 1).long()
    over = stops.cumsum(1) > stops
    return Draw(new_ids, *(each.masked_fill(over if each.ndim == 2 else over[..., None], 0) for each in fields))


def generate(
    model: Any,
    inputs: Tensor | None = None,
    *,
    seeds: Tensor | None = None,
    top_logprobs: int | None = None,
    **kwargs: Any,
) -> Any:
    """`model.generate(inputs, **kwargs)`, sampled or greedy, with TopKSampler drawing each token.

    With `seeds`, one for each returned sequence, its random numbers do not depend on the batch. With `top_logprobs`,
    even 0, the result is a pair: generate's own, and a `Draw` of the new tokens [sequences, steps, ...].
    """
    if seeds is not None:
        check.tensor("seeds", seeds, ("sequences",), dtypes=check.INDICES)
    if top_logprobs is not None:
        check.integer("top_logprobs", top_logprobs, low=0)
    draws = []

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Any:
        mode = generation_config.get_generation_mode(kwargs.get("assistant_model")).value
        if mode not in ("sample", "greedy_search"):
            raise ValueError(f"generate: expected sampling or greedy search, got {mode}; use model.generate for that")
        if generation_config.output_scores and generation_config.return_dict_in_generate:
            raise ValueError(
                "output_scores: expected False, since no scores are made; use top_logprobs or output_logits"
            )
        drawer, stops = _Drawer(logits_processor, mode == "sample", seeds, top_logprobs), _Stops(stopping_criteria)
        greedy = copy.copy(generation_config)
        greedy.do_sample = False
        # transformers keeps these two from a custom loop.
        usual = model._extract_generation_mode_kwargs(None, {}, kwargs.get("synced_gpus"), None, kwargs.get("streamer"))
        output = model._sample(input_ids, generation.LogitsProcessorList([drawer]), stops, greedy, **usual, **rest)
        if drawer.draws:
            sequences = output if isinstance(output, Tensor) else output.sequences
            draws.append(_stacked(drawer.draws, stops.stopped, sequences[:, input_ids.shape[1] :]))
        return output

    output = model.generate(inputs, custom_generate=decode, **_with_stop_strings(model, kwargs))
    return output if top_logprobs is None else (output, *draws)


def _with_stop_strings(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Beside a custom loop, transformers loses the tokenizer that they need. So they become a criterion here."""
    configs = (kwargs.get("generation_config"), model.generation_config)
    strings = kwargs.get("stop_strings", next(filter(None, (each and each.stop_strings for each in configs)), None))
    if not strings or kwargs.get("tokenizer") is None:
        return kwargs
    criteria = [*(kwargs.get("stopping_criteria") or ()), generation.StopStringCriteria(kwargs["tokenizer"], strings)]
    return kwargs | {"stop_strings": None, "stopping_criteria": generation.StoppingCriteriaList(criteria)}
