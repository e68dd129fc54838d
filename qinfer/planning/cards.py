"""Reads the names of GPUs, to plan for a machine other than this one."""

import difflib
import logging
import re

from ..loaders import QinferError
from .card_table import CARDS, Card, PeerLink
from .hardware import Gpu
from .placement import OLDEST_TRITON_CARD

_log = logging.getLogger("qinfer")

_PCIE_4_BYTES_PER_S = 31.5e9
_UNITS = {"g": 1 << 30, "m": 1 << 20}
_MOST_CARDS = 256
_SIZE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([gm])i?b?")
_TIMES = r" ?[x*\u00d7] ?"
# The x of "7900 XT", "RTX 500", "RX 580" or "Max 128" is no times sign.
_COUNT_FIRST, _COUNT_LAST = (
    re.compile(rf"(?P<count>\d{{1,9}}){_TIMES}(?!tx|t\b)(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?)(?<![rg]t)(?<!\br)(?<!\bma){_TIMES}(?P<count>\d{{1,3}})"),
)
# A line of `nvidia-smi --query-gpu=name,memory.total --format=csv,noheader`, which is one card and not two.
_NAME_AND_MEMORY = re.compile(r"^((?:nvidia|tesla|quadro|geforce) [^,\n]+), (\d{1,9}) mib\s*?$", re.MULTILINE)
# Other spellings, each with ours. They are applied in order.
_SPELLINGS = {
    r"^gpu \d+:|\(uuid:.*": "",  # from `nvidia-smi -L`
    r"(?<=blackwell) max-?q|(?<=6000) max-?q|(?<=pro) max-?q": "",
    r"max[- ]?q|mobile|notebook": "laptop",
    r"blackwell": "pro",
    r"(\d{4} ?(?:ti)? ?)s\b": r"\1super",
    r"a(?=\d{4} ?ada)": "",
    r"(?<=gh200).(?:120|480) ?gb?": "",  # the size of its processor's memory
    r"(?<=h20).3e": " 141gb",
    r"(?<=b200).192 ?gb?|(?<=b300).288 ?gb?": "",  # the size that was announced
    r"(?<=sxm6) ac": "",
    r"2000e": "2000",
    r"dgx spark": "gb10",
    r"pci-e": "pcie",
}
# Words that may come in any order. A board is the same card in another form, so its word is only a preference.
_KINDS, _BOARDS = ("laptop", "ada", "pro", "sff", "nvl"), ("pcie", "server")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|[rg]tx|gpu|generation|lovelace|workstation|edition|with|design|founders|\bfe\b|\boem\b"
    rf"|lhr|active|dgxs|sxm\d?|hbm\d?e?|gddr\dx?|{'|'.join(_KINDS + _BOARDS)}|[^a-z0-9]"
)
_OTHER_MAKERS = {
    "AMD": r"amd|radeon|instinct|ryzen|strix|vega|\brx|\bmi ?\d|\d ?(xtx?|gre)\b|\b[wr][679]\d00|^[679]\d[05-7]0\b",
    "Intel": r"intel|\barc|gaudi|\bflex|\bmax 1\d{3}|\b(a[357][1578]0|b5[78]0|b[567]0)\b",
    "Apple": r"apple|\bmac|\bm[1-9](?!\d)",
}


def parse_gpus(listed: str) -> tuple[Gpu, ...]:
    """Read "4xL4", "3090,3060" or "2x24GiB"."""
    names: list[str] = []
    listed = _NAME_AND_MEMORY.sub(_as_one_name, listed.lower())
    for entry in filter(None, (" ".join(each.split()) for each in re.split(r"[,+;\n]", listed))):
        counted = _COUNT_LAST.fullmatch(entry) or _COUNT_FIRST.fullmatch(entry)
        name, count = (counted["name"], int(counted["count"])) if counted else (entry, 1)
        if not 0 < count <= _MOST_CARDS - len(names):
            raise QinferError(f'--gpus takes 1 to {_MOST_CARDS} cards, and "{entry}" makes {len(names) + count}.')
        names += [name] * count
    if not names:
        raise QinferError("--gpus lists no card. Give some, such as 4xL4, 3090,3060 or 2x24GiB.")
    gpus = {name: _gpu(name) for name in dict.fromkeys(names)}
    return tuple(gpus[name] for name in names)


def link_bytes_per_s(gpu: Gpu) -> float:
    """Return the bandwidth between host and GPU. An unknown card is assumed to have PCIe 4.0."""
    return next((card.link_bytes_per_s for card in _matches(gpu.name)), _PCIE_4_BYTES_PER_S)


def peer_link(gpu: Gpu) -> PeerLink:
    """Return how a card usually reaches another of its model. An unknown one is assumed to go through the host."""
    return next((card.peer_link for card in _matches(gpu.name)), "host")


def _as_one_name(line: re.Match[str]) -> str:
    with_size = f"{line[1]} {round(int(line[2]) / 1024)}gb"
    return with_size if _matches(with_size) else line[1]


def _gpu(name: str) -> Gpu:
    if size := _SIZE.fullmatch(name):
        return Gpu(f"{size[1]} {size[2].upper()}iB card", int(float(size[1]) * _UNITS[size[2]]), (8, 0))
    if not (matches := _matches(name)):
        raise _unknown(name)
    card = matches[0]
    if others := [each.name for each in matches if each.gigabytes != card.gigabytes]:
        _log.warning(f'"{name}" is taken to have {card.gigabytes} GB. There is also the {" and the ".join(others)}.')
    if card.capability < OLDEST_TRITON_CARD:
        _log.warning(
            f"The {card.name} is too old for qinfer's kernels, which need a T4, a GTX 16 or an RTX card. At best it "
            "runs the much slower torch backend, with a build of PyTorch that still supports it."
        )
    return Gpu(card.name, card.usable_mib << 20, card.capability, card.memory_gb_per_s * 1e9)


def _matches(name: str) -> list[Card]:
    """Return the cards that a name may mean, the likeliest first."""
    key, words = _parse(name)
    cards = [(card, own) for card, model, own in _KNOWN if _is_spelling(key, model, card)]
    # Some cards exist only in laptops, and their names need not say so.
    for wanted in (words, words | {"laptop"}):
        if of_kind := [(card, own) for card, own in cards if (own ^ wanted).isdisjoint(_KINDS)]:
            return [card for card, own in of_kind if own == wanted] or [card for card, _ in of_kind]
    return []


def _is_spelling(key: str, model: str, card: Card) -> bool:
    """True for the model alone, or with a size between the card's usable and its advertised one."""
    size = re.fullmatch(r"([1-9]\d{0,3})(?:gi?b?)?", key[len(model) :]) if key.startswith(model) else None
    return key == model or bool(size and card.usable_mib // 1024 <= int(size[1]) <= card.gigabytes)


def _parse(name: str) -> tuple[str, set[str]]:
    """Return a name's model and size as one key, and its other words. "A100-PCIE-40GB" gives "a10040gb" and "pcie"."""
    name = name.lower().replace("_", " ")
    for spelling, ours in _SPELLINGS.items():
        name = re.sub(spelling, ours, name)
    return _FILLER.sub("", name), {word for word in _KINDS + _BOARDS if word in name}


def _unknown(name: str) -> QinferError:
    for maker, pattern in _OTHER_MAKERS.items():
        if re.search(pattern, name):
            return QinferError(
                f'"{name}" is a GPU of {maker}, and qinfer runs only on NVIDIA cards and on the CPU. For the CPU, plan '
                "with --device cpu in place of --gpus."
            )
    key = _parse(name)[0]
    likeness = {card.name: difflib.SequenceMatcher(None, key, model).ratio() for card, model, _ in _KNOWN}
    nearest = sorted(likeness, key=likeness.__getitem__, reverse=True)[:3]
    return QinferError(
        f'qinfer knows no card "{name}". The nearest names are {", ".join(nearest)}. Any card can be given by its '
        "memory, such as 2x24GiB."
    )


_KNOWN = [(card, *_parse(re.sub(r" \d+GB$", "", card.name))) for card in CARDS]
