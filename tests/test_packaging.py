import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.conftest import MAY_BE_MISSING
from tests.processes import ROOT

SOURCE_FOLDERS = ["qinfer", "loaders", "qkernels"]
# It has no __main__ guard, and the application around it owns the names `loaders` and `cli`.
SCRIPT = """
import sys, cli, loaders, qinfer
from qinfer import LLM, SamplingParams
llm = LLM(model=sys.argv[1], tensor_parallel_size=2, quantization="fp8")
[output] = llm.generate(["Hello"], SamplingParams(max_tokens=3, ignore_eos=True))
print(len(output.outputs[0].token_ids), cli.OWNER, loaders.OWNER, qinfer.__file__, qinfer.__version__)
"""
COLLECT_WITHOUT = """
import sys, pytest
sys.modules.update(dict.fromkeys(sys.argv[1:]))
sys.exit(pytest.main(["--collect-only", "-q", "-m", "gpu", "-p", "no:cacheprovider"]))
"""


def python(*arguments, cwd, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("qinfer.commands", {"torch", "numpy", "rich"}),
        ("qinfer.worker.lifecycle", {"transformers", "tokenizers", "triton"}),
    ],
)
def test_heavy_imports_are_lazy(module, unwanted):
    imported = python("-c", f"import json, sys, {module}; print(json.dumps(list(sys.modules)))", cwd=ROOT)
    assert not unwanted & set(json.loads(imported))


def test_the_gpu_tests_are_collected_without_the_server_and_the_peers():
    collected = python("-c", COLLECT_WITHOUT, *MAY_BE_MISSING, cwd=ROOT)
    files = set(re.findall(r"test_(\w+)\.py::", collected))
    assert files >= {
        "attention",
        "experts",
        "elementwise",
        "matmul",
        "real_sizes",
        "rotate_and_cache",
        "router",
        "sampling",
    }
    assert files >= {"calibration", "graph_runner", "nccl", "whole_models", "newer_families", "host_experts"}
    assert "-as-sm" not in collected
    assert "could not import 'fastapi'" in collected


def installed(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    source, site = tmp_path / "source", tmp_path / "site"
    made = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*venv*", "*.so")
    shutil.copytree(ROOT, source, ignore=made)
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source, cwd=tmp_path)
    return source, site


def test_the_installed_package_runs_beside_an_applications_own_modules(tiny, tmp_path, monkeypatch):
    # Optimizing the kernels would take most of this test's time.
    monkeypatch.setenv("CC", """sh -c 'cc "$@" -Og' --""")
    (source, site), application = installed(tmp_path), tmp_path / "application"
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "qinfer", "qkernels"}
    assert len(list(site.glob("q*/**/*.py"))) == sum(len(list((ROOT / each).rglob("*.py"))) for each in SOURCE_FOLDERS)

    application.mkdir()
    (application / "main.py").write_text(SCRIPT)
    for name in ("cli", "loaders"):
        (application / f"{name}.py").write_text("OWNER = 'application'")
    printed = python("main.py", tiny("llama"), cwd=application, path=site)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert printed.split() == ["3", "application", "application", str(site / "qinfer" / "__init__.py"), version]
    # In its own folder the checkout shadows the installed package.
    run = ("cli.py", "run", tiny("llama"), "-p", "Hi", "--max-tokens", 2, "--json", "--device", "cpu")
    assert json.loads(python(*run, cwd=source, path=site))["backend"] == ("cpu" if shutil.which("cc") else "torch")


def test_with_no_compiler_the_install_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    _, site = installed(tmp_path)
    assert (site / "qkernels/cpu/library.py").exists()
    assert not list(site.rglob("*.so"))
