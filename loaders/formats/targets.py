"""Matches a module against the lists in a quantizer's settings. Only a plan from the config alone goes by them."""

import fnmatch
import re
from collections.abc import Iterable

from ..checkpoint import usual_name
from ..settings import Settings

# Where transformers and vLLM list the modules that are not quantized.
SKIPPED_KEYS = ("modules_to_not_convert", "ignored_layers")


def spellings(module: str) -> tuple[str, ...]:
    """Return a module's usual name, and those that it has in a model that also reads images."""
    return module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)


def is_listed(module: str, patterns: Iterable[str]) -> bool:
    """A pattern is a name, whole words of a name, a name with wildcards, or a regular expression after "re:"."""
    return any(_matches(module, pattern) for pattern in patterns)


def read_patterns(settings: Settings, *keys: str) -> tuple[str, ...]:
    lists = (each for key in keys if isinstance(each := settings.get(key), list))
    return tuple(str(pattern) for each in lists for pattern in each)


def _matches(module: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        try:
            return any(re.match(pattern[3:], name) for name in spellings(module))
        except re.error:
            return False
    if "*" in pattern:
        return any(fnmatch.fnmatchcase(name, pattern) for name in spellings(module))
    last_word = pattern.rpartition(".")[2]
    # Renaming is slow, and a list can have thousands of names.
    return last_word in module and f".{usual_name(pattern)}." in f".{module}."
