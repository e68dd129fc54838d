"""Imports run one way, so that each folder can be read knowing only those below it."""

import ast
import re
from importlib.util import resolve_name

import pytest

from tests.processes import ROOT

PUBLIC_FILES = {"__init__.py", "__main__.py", "llm.py", "outputs.py", "sampling_params.py"}
# Each may import only those after it.
ORDER = [
    "cli",
    "qinfer.__main__",
    "qinfer.llm",
    "qinfer.commands",
    "qinfer.server",
    "qinfer.workflows",
    "qinfer.doctor",
    "qinfer.gptq",
    "qinfer.probe",
    "qinfer.chat",
    "qinfer.engine",
    "qinfer.text",
    "qinfer.executor",
    "qinfer.worker",
    "qinfer.model",
    "qinfer.planning",
    "qinfer.outputs",
    "qinfer.sampling_params",
    "qinfer.config",
    "qinfer.utils",
    "qinfer.loaders",
    "qkernels",
]
# `loaders` is installed as `qinfer.loaders`, and the other two are not installed.
NEVER_IMPORTED = {"loaders", "tests", "benchmarks"}


def files_of(part):
    path = ROOT / part.replace("qinfer.loaders", "loaders").replace(".", "/")
    return sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def imports_of(path):
    """Yield absolute names, those inside functions too."""
    package = re.sub("^loaders", "qinfer.loaders", ".".join(path.relative_to(ROOT).parent.parts))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", ORDER)
def test_a_folder_imports_only_those_below_it(part):
    allowed = tuple(f"{each}." for each in ORDER[ORDER.index(part) :])
    for path in files_of(part):
        for name in imports_of(path):
            top = name.partition(".")[0]
            assert top not in NEVER_IMPORTED, (path, name)
            assert top not in ("cli", "qinfer", "qkernels") or f"{name}.".startswith(allowed), (path, name)


def test_the_top_of_the_package_is_the_public_interface_and_every_folder_has_its_place():
    package = ROOT / "qinfer"
    assert {path.name for path in package.glob("*.py")} == PUBLIC_FILES
    assert {f"qinfer.{path.parent.name}" for path in package.glob("*/__init__.py")} <= set(ORDER)
