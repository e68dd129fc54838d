"""Reads adapter_config.json. Each of PEFT's options is obeyed, has no bearing on inference, or is refused."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..checkpoint import usual_name
from ..files import ADAPTER_CONFIG
from ..formats.targets import spellings
from ..settings import Settings

_OBEYED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    # These two only decide which tensors were saved.
    *("bias", "lora_bias"),
}
_IDLE = {
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "lora_dropout", "layers_pattern"),
    *("modules_to_tie", "target_modules_to_tie", "megatron_core", "qalora_group_size", "merge_weights"),
    # PEFT itself switches it off for linear layers.
    "fan_in_fan_out",
    # They configure an initialization, which `init_lora_weights` names.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_NOT_IMPLEMENTED = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "megatron_config": "Megatron's layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}
# PEFT long took any other word for no task, so many adapters have one such as "CASUAL_LM".
_OTHER_TASKS = ("SEQ_CLS", "SEQ_2_SEQ_LM", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
# The others, such as PiSSA and LoftQ, change the base model's weights before training.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True, slots=True)
class LoraConfig:
    settings: Settings

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = Settings.read(folder / ADAPTER_CONFIG)
        settings.one_of("peft_type", ("LORA",))
        if settings.text("task_type", "") in _OTHER_TASKS:
            settings.refuse("task_type", '"CAUSAL_LM": qinfer only generates text')
        start = settings.get("init_lora_weights", True)
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_INITIALIZATIONS:
            settings.refuse(
                "init_lora_weights",
                "one that leaves the base model as it is. Save the adapter as plain LoRA, with PEFT's "
                "path_initial_model_for_weight_conversion, or merge it with merge_and_unload()",
            )
        for key in filter(settings.get, sorted(settings.values.keys() - _OBEYED - _IDLE)):
            # PEFT's variants are all switched on by keys of these two forms.
            if key in _NOT_IMPLEMENTED or key.startswith("use_") or key.endswith("_config"):
                settings.refuse(key, f"off: qinfer does not implement {_NOT_IMPLEMENTED.get(key, 'that option')}")
            logging.getLogger("qinfer").warning(f'In {settings.path}, "{key}" is no option of PEFT, and is ignored.')
        config = cls(settings)
        # A damaged value shows now, before any weights are downloaded.
        config.rank_and_scale("")
        config.why_not_targeted("")
        return config

    @property
    def base_revision(self) -> str | None:
        # Early releases of Unsloth put their name there, and no repository has such a revision.
        revision = self.settings.text("revision", "")
        return None if revision in ("", "unsloth") else revision

    @property
    def is_dora(self) -> bool:
        return self.settings.flag("use_dora")

    @property
    def keeps_tying(self) -> bool:
        return self.settings.flag("ensure_weight_tying")

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """`name` is that of a module, or of a parameter in `target_parameters`, as the adapter spells it."""
        ranks, rank_key = self._overridden("r", "rank_pattern", name)
        alphas, alpha_key = self._overridden("lora_alpha", "alpha_pattern", name)
        rank = ranks.count(rank_key, 8)
        alpha = 0.0 if alphas.get(alpha_key) == 0 else alphas.number(alpha_key, 8)
        return rank, alpha / (math.sqrt(rank) if self.settings.flag("use_rslora") else rank)

    def why_not_targeted(self, module: str) -> str | None:
        """Return the key that leaves out this linear module, whose tensors PEFT would then pass over."""
        layers, index = self.settings.integers("layers_to_transform"), re.search(r"\.(\d+)\.", module)
        everything: tuple[object, ...] = (None, "all-linear", [])
        if self._selects("exclude_modules", module):
            return "exclude_modules"
        if not (self._selects("target_modules", module) or self.settings.get("target_modules") in everything):
            return "target_modules"
        return "layers_to_transform" if layers and index and int(index[1]) not in layers else None

    def targets_parameter(self, name: str) -> bool:
        return self._selects("target_parameters", name)

    def saves_whole(self, module: str) -> bool:
        return any(module.endswith(each) for each in self._names("modules_to_save"))

    def token_indices(self, module: str) -> list[int]:
        """Return the rows of a table that were trained."""
        key = "trainable_token_indices"
        if not isinstance(by_module := self.settings.get(key), Mapping):
            return self.settings.integers(key)
        own: object = next((indices for name, indices in by_module.items() if module.endswith(name)), [])
        return Settings(self.settings.path, {key: own}).integers(key)

    def _overridden(self, key: str, patterns_key: str, name: str) -> tuple[Settings, str]:
        """Return where a module's value is: under the first pattern that matches the end of its name, or `key`."""
        patterns = Settings(self.settings.path, self.settings.section(patterns_key))
        matching = (each for each in patterns.values if self._matches(patterns_key, rf"(.*\.)?({each})", name))
        return (self.settings, key) if (pattern := next(matching, None)) is None else (patterns, pattern)

    def _selects(self, key: str, name: str) -> bool:
        if isinstance(pattern := self.settings.get(key), str):
            return self._matches(key, pattern, name)
        names = (name, *spellings(usual_name(name)))
        return any(f".{own}".endswith(f".{each}") for each in self._names(key) for own in names)

    def _matches(self, key: str, pattern: str, name: str) -> bool:
        # transformers may save the text part of a model under another prefix than the one that was matched.
        try:
            return any(re.fullmatch(pattern, own) for own in (name, *spellings(usual_name(name))))
        except re.error:
            self.settings.refuse(key, "made of valid regular expressions")

    def _names(self, key: str) -> list[str]:
        names = self.settings.get(key, [])
        if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
            self.settings.refuse(key, "a list of names")
        return names
