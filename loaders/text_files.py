"""The names of the files that hold a model's tokenizer and chat templates."""

import fnmatch
from collections.abc import Iterable
from pathlib import Path

_TOKENIZER = "tokenizer.json"
# Mistral names a SentencePiece model after the version of its chat format.
_SENTENCEPIECE = ("tokenizer.model", *(f"tokenizer.model.{version}" for version in ("v7m1", "v7", "v3", "v2", "v1")))
# In the order of preference.
VOCABULARY_FILES = (_TOKENIZER, "tekken.json", *_SENTENCEPIECE, "vocab.json", "merges.txt")
_TEMPLATE_FOLDER = "additional_chat_templates"
_SETTINGS_PATTERNS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{_TEMPLATE_FOLDER}/*.jinja",
    # Those that "fast_tokenizer_files" names, for certain versions of transformers.
    "tokenizer.[0-9]*.json",
)


def tokenizer_files(present: Iterable[str], with_spares: bool = False) -> list[str]:
    """Pick the tokenizer's files, the vocabulary last. `with_spares` keeps those that tokenizer.json makes needless."""
    names = sorted(present)
    vocabulary = [name for name in reversed(VOCABULARY_FILES) if name in names]
    settings = [name for pattern in _SETTINGS_PATTERNS for name in fnmatch.filter(names, pattern)]
    return settings + ([_TOKENIZER] if _TOKENIZER in names and not with_spares else vocabulary)


def tokenizer_files_in(folder: Path) -> list[str]:
    paths = (*folder.glob("*"), *folder.glob(f"{_TEMPLATE_FOLDER}/*"))
    return tokenizer_files((str(path.relative_to(folder)) for path in paths if path.is_file()), with_spares=True)


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)
