"""Resolves MODEL to its source: a Hugging Face checkpoint or a GGUF file, on disk or on the Hub."""

from .errors import QinferError
from .files import user_path
from .gguf.source import find_gguf_on_hub, find_local_gguf, split_tag
from .hub import ModelSource, OnlyGgufError, find_checkpoint


def find_model(model: str, revision: str | None = None, cache_dir: str | None = None) -> ModelSource:
    path, (place, tag) = user_path(model), split_tag(model)
    try:
        if source := find_local_gguf(model, revision, cache_dir):
            return source
        exists = path.exists()
    except OSError as error:
        raise QinferError(f"Cannot open {model}: {error.strerror}. Give a folder or a Hub name.") from None
    if tag and not exists:
        return find_gguf_on_hub(place, tag, revision, cache_dir)
    if path.suffix.lower() == ".gguf" and not exists:
        raise QinferError(f'There is no file "{model}". Check the path, or name a Hub model as owner/model:Q4_K_M.')
    try:
        return find_checkpoint(model, revision, cache_dir)
    except OnlyGgufError:
        return find_gguf_on_hub(model, None, revision, cache_dir)
