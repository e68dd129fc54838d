"""The Writer protocol, and the copying of the config and tokenizer files that both output formats need."""

import json
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ..families import TEXT_PARTS
from ..gguf.file import gguf_at
from ..gguf.vocabulary import generation_settings
from ..model import StoredModel
from ..settings import is_bare_utf8, read_json
from ..text_files import tokenizer_files_in

# Approximate size limit of a file. It is checksummed just before it is read, so it should fit in the page cache.
FILE_BYTES = 2 << 30
# They describe the source's weights, or name code that is not copied.
_OUTDATED_KEYS = ("quantization_config", "compression_config", "auto_map", "transformers_weights")


class Writer(Protocol):
    """Writes a checkpoint. The constructor writes nothing, and raises if the model cannot be written."""

    @property
    def nbytes(self) -> int:
        """The total size of the weight files."""

    def write(self, on_progress: Callable[[int], None]) -> None:
        """Fill the folder, which exists. The progress adds up to about `nbytes`."""


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_text_files(model: StoredModel, folder: Path, config_additions: Mapping[str, Any]) -> list[Path]:
    """Write the config with its overrides, and copy the tokenizer. Return the files at the top of the folder."""
    config = {key: value for key, value in model.spec.config.values.items() if key not in _OUTDATED_KEYS}
    gguf = gguf_at(model.folder)
    if not gguf and read_json(model.folder / "config.json").get("model_type") in TEXT_PARTS:
        logging.getLogger("qinfer").warning("The model also reads images. Only its text part is converted.")
        config["architectures"] = list(filter(None, [model.spec.family.text_class]))
    written = [folder / "config.json"]
    write_json(written[0], config | {"tie_word_embeddings": model.head is None, **config_additions})
    if gguf:
        written.append(folder / "generation_config.json")
        write_json(written[-1], generation_settings(gguf).values)

    sources = {name: model.tokenizer_folder / name for name in tokenizer_files_in(model.tokenizer_folder)}
    if (generation := model.folder / "generation_config.json").exists():
        sources[generation.name] = generation
    for name, source in sources.items():
        written.append(folder / name)
        written[-1].parent.mkdir(exist_ok=True)
        # Parsed in any case, or a damaged file would get a checksum that vouches for it.
        content = read_json(source) if source.suffix == ".json" else None
        if content is not None and not is_bare_utf8(source):
            write_json(written[-1], content)
        else:
            shutil.copyfile(source, written[-1])
    # A manifest of version 1 cannot name a file in a subfolder.
    return [path for path in written if path.parent == folder]
