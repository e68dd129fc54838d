import re

import pytest

from qinfer import QinferError
from qinfer.planning.cards import parse_gpus


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        ("4xL4", ["L4"] * 4),
        ("3090,3060", ["RTX 3090", "RTX 3060"]),
        (" 2 x NVIDIA GeForce RTX 3090 + a10g ", ["RTX 3090", "RTX 3090", "A10G"]),
        ("Tesla T4 x2", ["T4"] * 2),
        ("NVIDIA A100 80GB PCIe,A100-PCIE-40GB", ["A100 80GB", "A100 40GB"]),
        ("rtx4090", ["RTX 4090"]),
        ("2xRTX A6000", ["RTX A6000"] * 2),
        ("A100,A100-SXM4-80GB,h100", ["A100 40GB", "A100 80GB", "H100 80GB"]),
    ],
)
def test_names_are_matched_loosely(listed, names):
    assert [gpu.name for gpu in parse_gpus(listed)] == names


def test_any_card_can_be_given_by_its_memory():
    assert [gpu.total_bytes >> 20 for gpu in parse_gpus("2x24GiB,7.5g,512MiB")] == [24576, 24576, 7680, 512]


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ("RTX 3080", "nearest names are RTX 30.0"),
        ("3060 8GB", "no card"),
        ("3090 Ti", "nearest names are RTX 3090"),
        ("0xL4", "1 to 256"),
        (",", "no card"),
    ],
)
def test_what_is_not_understood_is_refused(listed, words):
    with pytest.raises(QinferError, match=words):
        parse_gpus(listed)


def test_the_cards_are_those_of_the_reference_table(shared):
    row = r"\| ([\w ]+?)(?: \(.*\))? \| (?:about )?(\d+) \| (\d+)\.(\d) \| (\d+) \|"
    rows = re.findall(row, (shared / "configs/README.md").read_text())
    assert len(rows) == 13
    for name, *figures in rows:
        [gpu] = parse_gpus(name)
        assert [gpu.total_bytes >> 20, *gpu.capability, gpu.bytes_per_s / 1e9] == list(map(int, figures))
