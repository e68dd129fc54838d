"""The tensors of a model folder, whichever files they are spread over."""

from collections.abc import Callable, Collection
from pathlib import Path

from .errors import QinferError
from .safetensors_file import StoredTensor, read_header
from .settings import Settings

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        names = weight_files([path.name for path in folder.iterdir()], folder.joinpath)
        if not names:
            raise QinferError(f"{folder} has no .safetensors files. Use a checkpoint in the safetensors format.")
        for name in names:
            for tensor in read_header(folder / name).values():
                if earlier := self._tensors.get(tensor.name):
                    raise QinferError(
                        f"Tensor {tensor.name} is in both {earlier.path} and {name}. Remove the file that is stale."
                    )
                self._tensors[tensor.name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        """Return a tensor that the config promises, checking that it has the promised shape."""
        way_out = "Check that config.json and the weights belong together, or download them again."
        if name not in self:
            raise QinferError(f"Tensor {name} is missing from {self._folder}. {way_out}")
        tensor = self._tensors[name]
        if shape is not None and tensor.shape != shape:
            raise QinferError(
                f"Tensor {name} in {tensor.path} has shape {list(tensor.shape)}, not {list(shape)}. {way_out}"
            )
        return tensor


def weight_files(present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Pick the files that hold the weights from those in a folder or a Hub repository, in transformers' order."""
    if _SINGLE_FILE in present:
        return [_SINGLE_FILE]
    if _INDEX not in present:
        # Names that start with a dot are what macOS and editors leave behind.
        return sorted(name for name in present if name.endswith(".safetensors") and name[0] != "." and "/" not in name)
    index = Settings.read(fetch(_INDEX))
    names = index.section("weight_map").values()
    if not names or not all(isinstance(name, str) and _stays_inside(Path(name)) for name in names):
        index.refuse("weight_map", "a map from tensors to files in the model's folder")
    return sorted(set(names))


def _stays_inside(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts
