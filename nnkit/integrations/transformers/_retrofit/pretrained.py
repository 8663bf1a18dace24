"""The retrofitted model's class and its config's, and how `from_pretrained` finds them."""

import json
import os
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from nnkit.integrations.transformers._retrofit import adapters
from nnkit.integrations.transformers._retrofit.additions import Additions
from nnkit.integrations.transformers._retrofit.mixin import Mixin, subclass
from nnkit.integrations.transformers._retrofit.state import is_addition

# transformers' error for an unknown type quotes it, and so says what to import.
MODEL_TYPE = "nnkit.integrations.transformers.retrofit"
# A family's own class only warns of another type, and would load the model without its additions. It refuses this.
_NOT_A_BOOL = "This model needs `import nnkit.integrations.transformers`, and then AutoModelForCausalLM"


class Model(Mixin):
    @staticmethod
    def _attributes(original: Any) -> dict[str, Any]:
        return {"config_class": subclass(Config, original.config_class)}

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(config, "retrofit"):
            raise ValueError(
                "config: expected a retrofitted model's, got a plain one. Load the model, then retrofit it"
            )
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        Additions(self, **config.retrofit).attach()

    def __setattr__(self: Any, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # PEFT's last step in adapting a model.
        if name == "peft_config":
            adapters.include_additions(self, value)

    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers would only report the additions that it has left out."""
        before = set(getattr(self, "peft_config", ()))
        report = super().load_adapter(*args, **kwargs)  # type: ignore[misc]
        if skipped := sorted(filter(is_addition, report.unexpected_keys)):
            if added := set(self.peft_config) - before:
                self.delete_adapter(list(added))
            raise ValueError(
                f"adapter: expected one that loads whole, but {skipped[0]} did not. Retrofit its base with the same "
                "settings. transformers 5.17 loads no modules_to_save, so there use PeftModel.from_pretrained"
            )
        return report


class Config(Mixin):
    """The family's config, with the settings in `retrofit`. Only its file has another `model_type`.

    In memory the type stays, as PEFT's defaults and the weight conversions go by it.
    """

    @staticmethod
    def _attributes(original: Any) -> dict[str, Any]:
        # The Auto classes go by the name, and must not take it for the family's.
        return {"__qualname__": f"Retrofitted{original.__name__}", "__module__": __name__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        config_class(self._bases[1])

    def to_json_file(self: Any, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        stored = json.loads(self.to_json_string(use_diff=use_diff))
        stored["retrofit"] |= {"original": {name: stored.get(name) for name in _REPLACED}}
        # Servers choose their code by the architecture.
        architectures = [f"Retrofitted{name}" for name in stored.get("architectures") or ()]
        stored |= {"model_type": MODEL_TYPE, "use_cache": _NOT_A_BOOL, "architectures": architectures}
        # The family's remote code would load it without its additions.
        stored.pop("auto_map", None)
        Path(json_file_path).write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    @classmethod
    def _dict_from_json_file(cls, json_file: str | os.PathLike[str]) -> dict[str, Any]:
        return _restored(super()._dict_from_json_file(json_file))  # type: ignore[misc]


_REPLACED = ("model_type", "use_cache", "architectures")


def _restored(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("model_type") != MODEL_TYPE:
        return stored
    settings = dict(stored["retrofit"])
    original = {name: value for name, value in settings.pop("original").items() if value is not None}
    return {name: value for name, value in stored.items() if name not in _REPLACED} | original | {"retrofit": settings}


def config_class(original: type) -> Any:
    """The retrofitted kind of a family's config. From now on AutoModelForCausalLM knows its model."""
    config, model = subclass(Config, original), subclass(Model, MODEL_FOR_CAUSAL_LM_MAPPING[original])
    # AutoModelForCausalLM.register refuses a family that runs on another's model, as InternLM3 does on Llama's.
    MODEL_FOR_CAUSAL_LM_MAPPING.register(config, model, exist_ok=True)
    return config


class _AnyFamily(PreTrainedConfig):
    """What AutoConfig finds for a saved model. It passes the file on to the class for that model's family."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        restored = _restored(config_dict)
        return config_class(CONFIG_MAPPING[restored["model_type"]]).from_dict(restored, **kwargs)


def register() -> None:
    AutoConfig.register(MODEL_TYPE, _AnyFamily, exist_ok=True)
