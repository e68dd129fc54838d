"""Makes the files of a Hugging Face tokenizer from a GGUF file's metadata."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from ..errors import QinferError
from .file import GgufFile
from .splitting import SPLITTINGS
from .vocabulary import CONTROL, SPACE, UNKNOWN, Vocabulary

Json = dict[str, Any]

# SentencePiece's own limit.
_LONGEST_PIECE = 512
_ONE_TOKEN = {"single_word": False, "lstrip": False, "normalized": False}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_OTHER_TOKENIZER = "Give --tokenizer the model that the file was made from."
# Phi-3's other special tokens swallow the white space after them, which no key says.
_PHI3_PLAIN_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_folder(file: GgufFile) -> Path | None:
    """Write the tokenizer's files, if there is one, into a folder of the user's cache that is named by their hash."""
    if file.settings.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return None
    vocabulary = Vocabulary.read(file)
    contents = {"tokenizer.json": _tokenizer(file, vocabulary), "tokenizer_config.json": _settings(file, vocabulary)}
    files = {name: json.dumps(content, ensure_ascii=False).encode() for name, content in contents.items()}
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 - it never raises
    with suppress(OSError):
        return _written(cache / "qinfer" / "tokenizers" / xxhash.xxh3_128_hexdigest(b"".join(files.values())), files)
    # A container's home is often read-only.
    try:
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="qinfer-"), ignore_errors=True)
        return _written(Path(folder), files)
    except OSError as error:
        raise QinferError(f"Cannot write the tokenizer in {cache}: {error.strerror}. Set XDG_CACHE_HOME.") from None


def _written(folder: Path, files: Mapping[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if not ((folder / name).is_file() and (folder / name).read_bytes() == content):
            # Other processes may be reading the file, or writing it too.
            with tempfile.TemporaryDirectory(dir=folder.parent) as own:
                Path(own, name).write_bytes(content)
                Path(own, name).replace(folder / name)
    return folder


def _settings(file: GgufFile, vocabulary: Vocabulary) -> Json:
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    content: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    # transformers makes a special token of each that is named here, which would change how text is split.
    ids = {key: vocabulary.special_id(role) for key, role in roles.items()}
    content |= {key: vocabulary.tokens[id_] for key, id_ in ids.items() if id_ in vocabulary.added}
    prefix, settings = "tokenizer.chat_template", file.settings
    keys = [key for key in settings.values if key == prefix or key.startswith(f"{prefix}.")]
    templates = [{"name": key[len(prefix) + 1 :] or "default", "template": settings.text(key)} for key in keys]
    return content | ({"chat_template": settings.text(prefix) if keys == [prefix] else templates} if keys else {})


def _tokenizer(file: GgufFile, vocabulary: Vocabulary) -> Json:
    settings, kind = file.settings, file.settings.text("tokenizer.ggml.model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise QinferError(
            f"{file.path} has a tokenizer of the kind {kind!r:.40}, which qinfer lacks. {_OTHER_TOKENIZER}"
        )
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "dna_auto_tags"):
        if settings.get(f"tokenizer.ggml.{key}"):
            settings.refuse(f"tokenizer.ggml.{key}", f"false. {_OTHER_TOKENIZER.rstrip('.')}")
    is_bytes = kind == "gpt2" and settings.get("tokenizer.ggml.pre") != "gemma4"
    parts, opens_with_bos = _byte_level(file) if is_bytes else (_with_marked_spaces(file, vocabulary), True)
    ids = {token: id_ for id_, token in enumerate(vocabulary.tokens)}
    merges = _merges_by_score(vocabulary, ids) if kind == "llama" else vocabulary.merges()
    parts["model"] |= {"type": "BPE", "vocab": ids, "merges": merges}
    if settings.flag("tokenizer.ggml.normalizer.nfc"):
        parts["normalizer"] = {
            "type": "Sequence",
            "normalizers": [{"type": "NFC"}, *filter(None, [parts.get("normalizer")])],
        }

    strips = kind == "llama" and settings.get("general.architecture") == "phi3"
    added = [
        {"id": id_, "content": (token := vocabulary.tokens[id_]), **_ONE_TOKEN}
        | {"special": vocabulary.types[id_] in (CONTROL, UNKNOWN), "rstrip": strips and token not in _PHI3_PLAIN_TOKENS}
        for id_ in sorted(vocabulary.added)
    ]
    # Early files of Gemma 4 wrongly switch its first token off.
    opens_with_bos = kind == "gemma4" or settings.flag("tokenizer.ggml.add_bos_token", opens_with_bos)
    first = vocabulary.special_id("bos") if opens_with_bos else None
    last = vocabulary.special_id("eos") if settings.flag("tokenizer.ggml.add_eos_token") else None
    return {"version": "1.0", "added_tokens": added, "post_processor": _enclosing(vocabulary, first, last), **parts}


def _byte_level(file: GgufFile) -> tuple[Json, bool]:
    """Return the parts of a byte-level tokenizer, and whether it usually begins a text with a token."""
    if (name := str(file.settings.get("tokenizer.ggml.pre", "default"))) not in SPLITTINGS:
        raise QinferError(
            f"{file.path} splits text by the pattern {name!r:.40}, which qinfer lacks. {_OTHER_TOKENIZER}"
        )
    splitting = SPLITTINGS[name]
    steps = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in splitting.patterns
    ]
    # Earlier converters did not record the normalizer.
    is_composed = splitting.composes and "tokenizer.ggml.normalizer.nfc" not in file.settings
    parts = {
        "normalizer": {"type": "NFC"} if is_composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, _BYTE_LEVEL]},
        "model": {"ignore_merges": splitting.takes_whole_words},
        "decoder": _BYTE_LEVEL,
    }
    return parts, splitting.opens_with_bos


def _with_marked_spaces(file: GgufFile, vocabulary: Vocabulary) -> Json:
    """Return the parts of a tokenizer like SentencePiece's, which marks spaces and spells rare characters in bytes."""
    settings, key = file.settings, "tokenizer.ggml.metaspace.prepend_scheme"
    is_gemma = settings.text("general.architecture").startswith("gemma")
    usually_prepends = settings.get("tokenizer.ggml.model") == "llama" and not is_gemma
    prepends = settings.flag("tokenizer.ggml.add_space_prefix", usually_prepends)
    scheme = settings.one_of(key, ("always", "first", "never")) if key in settings and prepends else None
    marks: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    unmarks: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    parts: Json = {}
    if scheme:
        parts["pre_tokenizer"] = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    elif prepends:
        marks.insert(0, {"type": "Prepend", "prepend": SPACE})
    if prepends and scheme != "never":
        unmarks.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next(
        (token for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True) if kind == UNKNOWN), None
    )
    return parts | {
        "normalizer": {"type": "Sequence", "normalizers": marks},
        "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
        "decoder": {"type": "Sequence", "decoders": unmarks},
    }


def _merges_by_score(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[Sequence[str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score, whichever they are."""
    tokens, scores = vocabulary.tokens, vocabulary.scores()
    ordinary = ((id_, token) for id_, token in enumerate(tokens) if id_ not in vocabulary.added)
    merges = [
        (-scores[id_], -cut, id_, left, right)
        for id_, token in ordinary
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if (left := token[:cut]) in ids and (right := token[cut:]) in ids
    ]
    return [merge[3:] for merge in sorted(merges)]


def _enclosing(vocabulary: Vocabulary, first: int | None, last: int | None) -> Json:
    """Return the step that puts these tokens around a text."""

    def around(name: str, type_id: int) -> list[Json]:
        before, after = (
            [{"SpecialToken": {"id": vocabulary.tokens[id_], "type_id": type_id}}] if id_ is not None else []
            for id_ in (first, last)
        )
        return [*before, {"Sequence": {"id": name, "type_id": type_id}}, *after]

    used = {vocabulary.tokens[id_]: id_ for id_ in (first, last) if id_ is not None}
    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {token: {"id": token, "ids": [id_], "tokens": [token]} for token, id_ in used.items()},
    }
