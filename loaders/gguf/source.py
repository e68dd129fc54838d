"""Finds a model's GGUF files, on disk or on the Hub. Until they are downloaded, only their headers are fetched."""

import functools
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint import Headers
from ..errors import QinferError
from ..files import user_path
from ..hub import LISTING_TIMEOUT_S, ModelSource, hub_errors, repository_folder
from ..hub_cache import current_snapshot, usable_snapshot
from .choice import choices_in, choose, files_in, holds_only_gguf
from .file import GgufFile, is_gguf, parts_of, read_gguf, read_parts
from .tokenizer import tokenizer_folder


@dataclass(frozen=True, slots=True)
class GgufSource(ModelSource):
    """`folder` is the first file, which may not be here yet. `hub_files` are all the model's files on the Hub."""

    def download_tokenizer(self, other: str | None = None) -> Path:
        assert self.gguf
        if other not in (None, self.name):
            return ModelSource(self.name, self.folder, cache_dir=self.cache_dir).download_tokenizer(other)
        # Without a tokenizer, it is a place that has none of its files.
        return tokenizer_folder(self.gguf) or self.folder

    def download_weights(self) -> None:
        for name in sorted(self.hub_files):
            self._download(name)
        if self.hub_files:
            self._move_revision(min(self.hub_files))

    def lacks_weights(self) -> bool:
        return not all((self.snapshot / name).exists() for name in self.hub_files)

    def read_headers(self) -> Headers:
        return {}  # the model's spec lists the tensors

    @property
    def snapshot(self) -> Path:
        return self.folder.parents[min(self.hub_files).count("/")]


def find_local_gguf(model: str, revision: str | None, cache_dir: str | None) -> GgufSource | None:
    """Find a GGUF file by its path, or in a folder that has no other weights, or as FOLDER:TAG."""
    if is_gguf(path := user_path(model)):
        return _local(model, path.absolute(), cache_dir)
    place, tag = (model, None) if path.exists() else split_tag(model)
    if not (place and (folder := user_path(place)).is_dir()):
        return None
    # It may be a model's folder in the Hub's cache.
    folder = _snapshot_with(folder, revision, tag) or folder
    if not (tag or holds_only_gguf(files_in(folder))):
        return None
    return _local(model, folder.absolute() / choose(place, files_in(folder), tag).parts[0], cache_dir)


def find_gguf_on_hub(name: str, tag: str | None, revision: str | None, cache_dir: str | None) -> GgufSource:
    from huggingface_hub import model_info

    repository = repository_folder(name, cache_dir)
    try:
        with hub_errors(name):
            listing = model_info(name, revision=revision, timeout=LISTING_TIMEOUT_S, files_metadata=True)
    except QinferError:
        if not (cached := _snapshot_with(repository, revision, tag)):
            raise
        return _local(name, cached / choose(name, files_in(cached), tag).parts[0], cache_dir)
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or []}
    parts, snapshot = choose(name, sizes, tag).parts, repository / "snapshots" / str(listing.sha)
    if all((snapshot / part).exists() for part in parts):
        file = read_gguf(snapshot / parts[0])
    else:
        file = _read_remote(name, snapshot, tuple((part, sizes[part]) for part in parts))
    return GgufSource(name, file.path, frozenset(parts), cache_dir, revision, gguf=file)


def split_tag(model: str) -> tuple[str, str | None]:
    """Split owner/repository:TAG or FOLDER:TAG. As in vLLM, owner/repository/FILE.gguf names a file too."""
    place, _, tag = model.rpartition(":")
    if place and tag:
        return place, tag
    owner, *rest = model.split("/", 2)
    is_hub_name = owner and not (owner.startswith((".", "~")) or Path(owner).exists())
    if is_hub_name and len(rest) == 2 and model.lower().endswith(".gguf"):
        return f"{owner}/{rest[0]}", rest[1]
    return model, None


def _local(name: str, path: Path, cache_dir: str | None) -> GgufSource:
    file = read_gguf(path.with_name(parts_of(path.name)[0]))
    return GgufSource(name, file.path, cache_dir=cache_dir, gguf=file)


def _snapshot_with(repository: Path, revision: str | None, tag: str | None) -> Path | None:
    """Return a cached snapshot that has the model. Quantizations that were fetched at other times are in others."""

    def has_model(snapshot: Path) -> bool:
        files = files_in(snapshot)
        try:
            return bool(choose("", files, tag) if tag else choices_in(files) and holds_only_gguf(files))
        except QinferError:
            return False

    current = current_snapshot(repository, revision)
    if current and not any(map(has_model, current.parent.iterdir())):
        return None
    snapshot = usable_snapshot(repository, revision, [has_model])
    return snapshot if snapshot and has_model(snapshot) else None


# A command may look for its model more than once. A snapshot is named after its commit, so it never changes.
@functools.lru_cache(maxsize=1)
def _read_remote(name: str, snapshot: Path, sizes: tuple[tuple[str, int], ...]) -> GgufFile:
    return read_parts({snapshot / part: size for part, size in sizes}, functools.partial(_fetch, name, snapshot))


def _fetch(name: str, snapshot: Path, path: Path, offset: int, count: int) -> bytes:
    from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(name, path.relative_to(snapshot).as_posix(), revision=snapshot.name)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        hub_errors(name),
        get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as reply,
    ):
        hf_raise_for_status(reply)
        # A mirror may ignore the range, and begin to send the whole file.
        data, end = bytearray(), count if reply.status_code == 206 else offset + count
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) >= end:
                return bytes(data[end - count : end])
        raise ConnectionError(f"{path.name} ended early")
