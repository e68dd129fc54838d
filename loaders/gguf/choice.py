"""Picks one model among the GGUF files of a folder or a Hub repository, which often holds many quantizations."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import QinferError
from .file import GgufFile, parts_of, unsplit

_LABEL = re.compile(r"(?<![A-Z0-9])(UD-)?(I?Q\d(_[A-Z0-9]{1,3})+|TQ\d_\d|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![A-Z0-9])")
# Image encoders, draft layers and models, and what macOS leaves on other systems' disks.
_NOT_MODELS = ("*mmproj*", "mtp-*", "eagle3-*", "dflash-*", "dspark-*", ".*")
_MOST_REQUANTIZED_BITS = 4.625
_OTHER_WEIGHTS = ("*.safetensors", "*model*.bin")


@dataclass(frozen=True, slots=True)
class Choice:
    tag: str  # what the user types after a colon
    parts: tuple[str, ...]
    nbytes: int

    @property
    def grows(self) -> bool:
        """True if its name says that it is mostly of the types that are quantized again."""
        return bool(re.search("IQ[123]|TQ", _label(self.parts[0])))

    def held_bytes(self, any_quantization: GgufFile) -> int:
        """Return an estimate of its size once it is loaded."""
        weights = sum(math.prod(each.shape) for each in any_quantization.tensors.values())
        return max(self.nbytes, round(weights * _MOST_REQUANTIZED_BITS / 8) if self.grows else 0)


class ChoiceError(QinferError):
    """No one model was named. The planner catches it to say which of them fit."""

    def __init__(self, place: str, problem: str, choices: list[Choice]) -> None:
        self.place, self.problem, self.choices = place, problem, choices
        super().__init__(self.message())

    def message(self, verdict: str = "", fitting: Sequence[Choice] = ()) -> str:
        listed = ", ".join(f"{each.tag} ({spelled_size(each.nbytes)})" for each in self.choices)
        usual = (each for each in fitting or self.choices if each.tag == "Q4_K_M")
        example = next(usual, fitting[-1] if fitting else self.choices[0])
        return f"{self.place} {self.problem}: {listed}. {verdict}Name one, as in {self.place}:{example.tag}."


def files_in(folder: Path) -> dict[str, int]:
    """Return the sizes of a folder's files, and of GGUF files one level down, where repositories keep split ones."""
    paths = (*folder.iterdir(), *folder.glob("*/*.gguf"))
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths if path.is_file()}


def holds_only_gguf(files: Collection[str]) -> bool:
    """True if GGUF files are the only weights. A config.json beside them is often a stub."""
    beside = [name for name in files if "/" not in name]
    has_others = any(fnmatch.filter(beside, pattern) for pattern in _OTHER_WEIGHTS)
    return bool(_model_files(files)) and not (has_others and {"config.json", "adapter_config.json"} & set(beside))


def choose(place: str, sizes: Mapping[str, int], tag: str | None) -> Choice:
    """Return the model that a tag names, or without one the only model. A tag is a quantization or a file's name."""
    if not (choices := choices_in(sizes, with_copies=len(parts_of(tag or "")) > 1)):
        raise QinferError(f"{place} has no GGUF file of a model. Leave out :{tag}, or give another model.")
    if tag is None:
        matches = choices
    else:
        wanted = tag.upper()
        exact = [each for each in choices if wanted in _spellings(each)]
        matches = exact or [each for each in choices if _label(each.parts[0]).removeprefix("UD-") == wanted]
    if not matches:
        raise ChoiceError(place, f"has no {tag!r:.60}, only these", choices)
    if len(matches) > 1:
        raise ChoiceError(place, "has several GGUF models", matches)
    if missing := [name for name in matches[0].parts if name not in sizes]:
        raise QinferError(f"{place} lacks {missing[0]}. A split file needs all its parts in one folder.")
    return matches[0]


def choices_in(sizes: Mapping[str, int], with_copies: bool = False) -> list[Choice]:
    """Return the models among these files, the smallest first. Some repositories have a split copy of a whole one."""
    names = [name for name in _model_files(sizes) if with_copies or unsplit(name) == name or unsplit(name) not in sizes]
    models = sorted({tuple(parts_of(name)) for name in names})
    labels = Counter(_label(parts[0]) for parts in models)
    choices = []
    for parts in models:
        is_enough = (label := _label(parts[0])) and labels[label] == 1
        choices.append(Choice(label if is_enough else parts[0], parts, sum(sizes.get(name, 0) for name in parts)))
    return sorted(choices, key=lambda each: each.nbytes)


def _model_files(files: Collection[str]) -> list[str]:
    def is_a_model(name: str) -> bool:
        is_statistics = "imatrix" in name and not _label(name)
        return name.endswith(".gguf") and not (is_statistics or any(fnmatch.fnmatch(name, x) for x in _NOT_MODELS))

    return [name for name in files if is_a_model(PurePosixPath(name).name.lower())]


def _label(name: str) -> str:
    """Return the quantization that a file's name or its folder's mentions last, or ""."""
    return next((match[0] for match in reversed(list(_LABEL.finditer(name.upper())))), "")


def _spellings(choice: Choice) -> set[str]:
    paths = [PurePosixPath(name.upper()) for name in choice.parts]
    return {choice.tag.upper(), *(name for path in paths for name in (str(path), path.name, path.stem))}


def spelled_size(nbytes: int) -> str:
    if nbytes < 2**20:
        return f"{nbytes / 2**10:.0f} KiB"
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
