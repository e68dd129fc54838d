import ast
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from qkernels.triton import launch


def test_a_kernel_is_launched_with_its_tensors_card_current(monkeypatch):
    current, seen = [], []

    @contextmanager
    def device_guard(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device_guard)
    kernel = {(1,): lambda *arguments, **options: seen.extend(current)}
    launch.launch(kernel, (1,), SimpleNamespace(device=torch.device("cuda:3")))
    assert seen == [torch.device("cuda:3")]


def test_no_kernel_is_launched_in_another_way():
    launchers = []
    for path in Path(launch.__file__).parent.glob("*.py"):
        calls = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        launchers += [path.name for call in calls if isinstance(call.func, ast.Subscript)]
    assert launchers == ["launch.py"]
