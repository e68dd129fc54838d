"""Resolves a checkpoint to a local folder, downloading from the Hugging Face Hub only what is needed."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from .checkpoint import Headers
from .converted import MANIFEST, read_manifest
from .errors import QinferError, first_line
from .files import ADAPTER_CONFIG, WeightFiles, holds_only_adapter, no_model, user_path, weight_files
from .formats import SETTINGS_FILES
from .gguf.choice import files_in, holds_only_gguf
from .gguf.file import GgufFile
from .hub_cache import FOR_A_MODEL, FOR_A_TOKENIZER, Condition, current_snapshot, has_weights, usable_snapshot
from .stored import StoredTensor
from .text_files import VOCABULARY_FILES as VOCABULARY_FILES
from .text_files import has_vocabulary, tokenizer_files

if TYPE_CHECKING:
    from .lora.source import AdapterSource

LISTING_TIMEOUT_S = 10
_HEADERS_AT_ONCE = 8
_INNER_CONFIGS = ("*/config.json", "snapshots/*/config.json", f"*/{ADAPTER_CONFIG}")
_NO_CONFIG = "has no config.json. Use a Hugging Face checkpoint, which has one beside its weights."
_NO_TOKENIZER = "has no tokenizer. Give --tokenizer a folder or Hub model with tokenizer.json or tokenizer.model."


class OnlyGgufError(QinferError):
    """The repository has GGUF files in place of a checkpoint."""


class OnlyAdapterError(QinferError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} holds only a PEFT adapter, and a whole model is needed here.")


@dataclass(frozen=True, slots=True)
class ModelSource:
    """A model folder with a config.json. Other files download on demand, so that a model can be refused first."""

    name: str
    folder: Path
    hub_files: frozenset[str] = frozenset()
    cache_dir: str | None = None
    revision: str | None = None
    is_offline: bool = False  # it is a Hub model, and only what is cached can be had
    gguf: GgufFile | None = field(default=None, compare=False, repr=False)  # if that is what `folder` is
    adapter: "AdapterSource | None" = None

    @property
    def snapshot(self) -> Path:
        """A Hub model's folder in the cache, which is named after its commit."""
        return self.folder

    def download_format(self) -> None:
        for name in self.hub_files.intersection([*SETTINGS_FILES, MANIFEST]):
            self._download(name)

    def download_tokenizer(self, other: str | None = None) -> Path:
        """Download the model's text files. Return the tokenizer's folder: that of `other`, if one is named."""
        for name in (*self.hub_files.intersection(["generation_config.json"]), *tokenizer_files(self.hub_files)):
            self._download(name)
        return self.folder if other in (None, self.name) else _find_tokenizer(str(other), self.cache_dir)

    def download_weights(self) -> None:
        if self.is_offline and not has_weights(self.folder):
            raise QinferError(
                f"The weights of {self.name} are not all in the cache, and the Hub cannot be reached. Check the "
                "connection and unset HF_HUB_OFFLINE, or give a model folder."
            )
        files = self._weight_files()
        # If both copies are here, opening the folder gives the notice.
        if files.notice and not (self.folder / "model.safetensors").exists():
            logging.getLogger("qinfer").warning(files.notice)
        for name in files.tensors:
            self._download(name)
        self._move_revision("config.json")

    def lacks_weights(self) -> bool:
        return not all((self.folder / name).exists() for name in self._weight_files().tensors)

    def read_headers(self) -> Headers:
        """Fetch only the headers of the weight files. There are none to fetch if all the files are here."""
        names = [name for name in self._weight_files().tensors if name.endswith(".safetensors")]
        names = names if self.lacks_weights() else []
        with hub_errors(self.name), ThreadPoolExecutor(_HEADERS_AT_ONCE) as threads:
            return dict(zip(names, threads.map(self._read_header, names), strict=True))

    def _read_header(self, file_name: str) -> list[StoredTensor]:
        from huggingface_hub import parse_safetensors_file_metadata

        tensors = parse_safetensors_file_metadata(self.name, file_name, revision=self.folder.name).tensors
        return [StoredTensor(name, self.folder / file_name, t.dtype, tuple(t.shape), 0) for name, t in tensors.items()]

    def _weight_files(self) -> WeightFiles:
        """List the weight files in the Hub repository. A local model has none."""
        if not self.hub_files:
            return WeightFiles({})
        if manifest := read_manifest(self.folder):
            return WeightFiles(dict.fromkeys(sorted(self.hub_files & {file.path.name for file in manifest.files})))
        files = weight_files(self.name, self.hub_files, self._download, is_local=False)
        if not all(name.endswith(".safetensors") for name in files.tensors):
            raise QinferError(
                f"{self.name} has its weights only as pickles (.bin), which qinfer does not fetch. If you trust it, "
                f"run `hf download {self.name} --local-dir FOLDER` and give that folder."
            )
        return files

    def _move_revision(self, file_name: str) -> None:
        """Point the cache's revision at this snapshot, now that it is complete. Fetching by revision does that."""
        if self.hub_files and current_snapshot(self.snapshot.parents[1], self.revision) != self.snapshot:
            from huggingface_hub import hf_hub_download

            # The model is here, so a failure only leaves the earlier snapshot for use offline.
            with suppress(QinferError), hub_errors(self.name):
                hf_hub_download(self.name, file_name, revision=self.revision, cache_dir=self.cache_dir)

    def _download(self, file_name: str) -> Path:
        from huggingface_hub import hf_hub_download

        # Asking for the snapshot's commit keeps the files together.
        with hub_errors(self.name):
            return Path(hf_hub_download(self.name, file_name, revision=self.snapshot.name, cache_dir=self.cache_dir))


def find_checkpoint(model: str, revision: str | None = None, cache_dir: str | None = None) -> ModelSource:
    if folder := local_folder(model, "config.json and the weights"):
        return ModelSource(model, _model_folder(folder, revision), cache_dir=cache_dir)
    source = find_on_hub(model, revision, cache_dir, ["config.json"], _NO_CONFIG, FOR_A_MODEL)
    source.download_format()
    return source


def _find_tokenizer(name: str, cache_dir: str | None) -> Path:
    if folder := local_folder(name, "the tokenizer"):
        folder = usable_snapshot(folder, None, FOR_A_TOKENIZER) or folder
    else:
        # A config may be what names the tokenizer's class.
        source = find_on_hub(name, None, cache_dir, ["config.json", *VOCABULARY_FILES], _NO_TOKENIZER, FOR_A_TOKENIZER)
        folder = source.download_tokenizer()
    if not has_vocabulary(folder):
        raise QinferError(f"{name} {_NO_TOKENIZER}")
    return folder


def local_folder(name: str, contents: str) -> Path | None:
    path = user_path(name)
    try:
        is_folder, is_file = bool(name) and path.is_dir(), path.is_file()
    except OSError as error:
        raise QinferError(f"Cannot open {name}: {error.strerror}. Give a folder or a Hub name.") from None
    if is_file:
        raise no_model(name, [path.name], f"is a file. Give the folder that holds {contents}.")
    return path.absolute() if is_folder else None


def _model_folder(folder: Path, revision: str | None) -> Path:
    folder = usable_snapshot(folder, revision, FOR_A_MODEL) or folder  # if it is a model's folder in the Hub's cache
    present = [path.name for path in folder.iterdir()]
    if holds_only_adapter(present):
        raise OnlyAdapterError(str(folder))
    if "config.json" not in present:
        # A trainer's output folder holds one folder for each saved step.
        inner = sorted(path.parent for pattern in _INNER_CONFIGS for path in folder.glob(pattern))
        if inner:
            raise QinferError(
                f"{folder} has no config.json, but folders in it do. Give one of them, such as {inner[-1]}."
            )
        raise no_model(str(folder), present, _NO_CONFIG)
    return folder


def repository_folder(name: str, cache_dir: str | None) -> Path:
    from huggingface_hub import constants

    return user_path(cache_dir or constants.HF_HUB_CACHE).absolute() / f"models--{name.replace('/', '--')}"


def find_on_hub(
    name: str,
    revision: str | None,
    cache_dir: str | None,
    first_files: Sequence[str],
    otherwise: str,
    conditions: Sequence[Condition],
) -> ModelSource:
    """Find a snapshot, and download the first of `first_files` that it has. Without the Hub, look in the cache."""
    # Workers import this package too, and have no use for the Hub's client.
    from huggingface_hub import hf_hub_download, model_info

    repository, is_model = repository_folder(name, cache_dir), conditions is FOR_A_MODEL
    with hub_errors(name):
        try:
            listing = model_info(name, revision=revision, timeout=LISTING_TIMEOUT_S)
            files = frozenset(file.rfilename for file in listing.siblings or [])
            is_gguf = is_model and holds_only_gguf(files)
            first = None if is_gguf else next(filter(files.__contains__, first_files), None)
            # Fetching by revision would move it away from a complete snapshot, which other tools need offline too.
            earlier = current_snapshot(repository, revision)
            wanted = listing.sha if listing.sha and earlier and has_weights(earlier) else revision
            path = first and hf_hub_download(name, first, revision=wanted, cache_dir=cache_dir)
        except Exception:
            cached = usable_snapshot(repository, revision, conditions)
            files, path = frozenset(files_in(cached) if cached else ()), None
            is_gguf = is_model and holds_only_gguf(files)
            if not (is_gguf or (is_model and holds_only_adapter(files))):
                if not (cached and any((cached / each).exists() for each in first_files)):
                    raise
                return ModelSource(name, cached, cache_dir=cache_dir, is_offline=True)
    if is_gguf:
        raise OnlyGgufError(f"{name} has only GGUF files. Name one, as in {name}:Q4_K_M.")
    if is_model and holds_only_adapter(files):
        raise OnlyAdapterError(name)
    if not path:
        raise no_model(name, files, otherwise)
    return ModelSource(name, Path(path).parent.absolute(), files, cache_dir, revision)


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    # The Hub's client passes on the errors of whichever HTTP library it uses.
    except Exception as error:
        raise QinferError(_explain(name, error)) from None


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f'There is no folder "{name}", and that is no Hub name (owner/model) either. Check the path.'
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f'There is no folder or Hub model "{name}". Check the spelling; if it is private, {log_in}.'
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no such revision. See the branches at https://huggingface.co/{name}."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        missing = str(error.response.url).rpartition("/")[2]
        return f"{name} has no {missing}. Use a Hugging Face checkpoint with config.json and .safetensors files."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return (
            f'There is no folder "{name}", and the Hub refuses that name. Check the spelling; if it is gated, {log_in}.'
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f'"{name}" is neither a folder nor in the cache. Unset HF_HUB_OFFLINE to download it.'
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
        return f"Cannot store {name}: {error.strerror}. Make room, or choose another place with --download-dir."
    return f'Cannot download "{name}" ({first_line(error)}). Check the connection, or give a model folder.'
