"""Resolves MODEL to its source: a Hugging Face checkpoint or a GGUF file, on disk or on the Hub."""

import re

from .errors import QinferError
from .files import user_path
from .gguf.source import find_gguf_on_hub, find_local_gguf, split_tag
from .hub import ModelSource, OnlyGgufError, find_checkpoint

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def find_model(model: str, revision: str | None = None, cache_dir: str | None = None) -> ModelSource:
    path, (place, tag) = user_path(model), split_tag(model)
    try:
        if source := find_local_gguf(model, revision, cache_dir):
            return source
        exists = path.exists()
    except OSError as error:
        raise QinferError(f"Cannot open {model}: {error.strerror}. Give a folder or a Hub name.") from None
    # A colon may also be part of a path, or of a link.
    if path.suffix.lower() == ".gguf" and not (exists or (tag and _HUB_NAME.fullmatch(place))):
        raise QinferError(f'There is no file "{model}". Check the path, or name a Hub model as owner/model:Q4_K_M.')
    if tag and not exists:
        return find_gguf_on_hub(place, tag, revision, cache_dir)
    try:
        return find_checkpoint(model, revision, cache_dir)
    except OnlyGgufError:
        return find_gguf_on_hub(model, None, revision, cache_dir)
