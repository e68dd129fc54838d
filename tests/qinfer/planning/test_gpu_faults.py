"""Cards that PyTorch cannot use are named once, with the way out."""

import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from qinfer import QinferError
from qinfer.commands import qinfer
from qinfer.config.options import parse_options
from qinfer.doctor.examination import examine
from qinfer.executor import torchrun
from qinfer.gptq.calibration import Calibration
from qinfer.planning import hardware, placement
from qinfer.planning.driver import Driver, query_driver
from qinfer.planning.hardware import Gpu, Machine, this_machine
from qinfer.planning.load_plan import find_source, open_model
from qinfer.workflows.load import prepare_model

OLD, NEW = Driver("550.54.15", 12040, 0, 0, 2), Driver("580.65.06", 13000, 0, 0, 2)
GUESS = "Unexpected error from cudaGetDeviceCount(). Did you run some that might have already set an error? "
AMPERE, PASCAL = ("RTX 3090", 8, 6, True), ("GTX 1080", 6, 1, False)


@pytest.fixture
def pretend(monkeypatch):
    """pretend(driver) gives this process that driver, and runs the real listing script on a stand-in for CUDA."""

    def install(driver, cuda="13.0", cards=(), error="The driver is too old. Update it."):
        def init():
            if not cards:
                raise RuntimeError(error)

        def properties(index):
            name, major, minor, _ = cards[index]
            return SimpleNamespace(name=name, total_memory=24 << 30, major=major, minor=minor, uuid=index)

        def ones(size, device):
            if not cards[torch.device(device).index][-1]:
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            return torch.ones(size)

        def run(command, **options):
            api = SimpleNamespace(init=init, device_count=lambda: len(cards), get_device_properties=properties)
            api.mem_get_info = lambda index: (20 << 30, 24 << 30)
            with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
                patch.setitem(sys.modules, "torch", SimpleNamespace(cuda=api, ones=ones))
                exec(command[-1], {})
            return subprocess.CompletedProcess(command, 0, output.getvalue(), "")

        monkeypatch.setattr(hardware, "subprocess", SimpleNamespace(run=run))
        monkeypatch.setattr(hardware, "has_driver", lambda: driver is not None)
        monkeypatch.setattr(hardware, "query_driver", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: bool(cuda))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    placement.warn_once.cache_clear()
    return install


@pytest.mark.parametrize(
    ("driver", "given", "words"),
    [
        (OLD, {}, r"550.54.15 \(CUDA 12.4\) is too old for PyTorch .*\(CUDA 13.0\).*driver 580 or newer.*cu126"),
        (Driver("470.1", 11040, 0, 0, 1), {"cuda": "12.6"}, "too old.*Install driver 525 or newer, or use --device"),
        (OLD, {"cuda": None}, "550.54.15.*has no CUDA.*cu126"),
        (NEW, {"cuda": None}, "580.65.06.*has no CUDA.*cu130"),
        (Driver("", 13000, 803, 18, 0), {}, "do not match the kernel module.*Reboot"),
        (Driver("", 13000, 100, 9, 1), {}, "not loaded.*modprobe"),
        (Driver("580.1", 0, 34, 0, 1), {}, "stub.*LD_LIBRARY_PATH"),
        (Driver("580.1", 0, None, 0, 1), {}, "Install the driver's libcuda.so.1"),
        (Driver("580.1", 13000, 802, 0, 8), {"error": f"{GUESS}Error 802: not yet"}, r"\): Error 802: not yet.*fabric"),
        (Driver("580.1", 13000, 999, 0, 1), {"error": "Odd, e.g. so. Bye."}, r"580.1.*e.g. so\. See whether"),
        (NEW, {"cards": [PASCAL]}, r"no kernels for GPU 0 \(GTX 1080, sm_61\).*cu126"),
        (NEW, {"cuda": "12.6", "cards": [("RTX 5090", 12, 0, False), AMPERE]}, "sm_120.*cu130.*VISIBLE_DEVICES=1,"),
    ],
)
def test_asking_for_cuda_names_the_cause_and_the_way_out(pretend, driver, given, words):
    pretend(driver, **given)
    with pytest.raises(QinferError, match=words):
        placement.usable_gpus(parse_options("model", device="cuda"), this_machine())


def test_a_choice_of_cards_that_do_not_exist_is_named(pretend, monkeypatch):
    pretend(Driver("580.1", 13000, 100, 0, 2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert this_machine().gpu_fault.cause == 'CUDA_VISIBLE_DEVICES="7" names none of the 2 card(s)'


def test_the_cards_before_one_without_kernels_stay_in_use(pretend, caplog):
    pretend(NEW, cards=[AMPERE, PASCAL])
    machine = this_machine()
    placement.announce_gpu_faults(parse_options("model"), [machine])
    assert [gpu.name for gpu in machine.gpus] == ["RTX 3090"]
    assert re.fullmatch(r"Using only the first 1 GPU\(s\): .*GPU 1 \(GTX 1080.*", *caplog.messages)


@pytest.mark.parametrize("work", ["load", "plan", "calibrate"])
def test_the_cpu_is_used_with_one_notice(pretend, tiny, tmp_path, caplog, work):
    options = parse_options(tiny("llama"), quantization="gptq" if work == "calibrate" else None)
    pretend(OLD)
    for _ in range(2):
        if work == "load":
            with prepare_model(options) as load_plan:
                assert not load_plan.budget.placement.on_gpu
        elif work == "plan":
            assert CliRunner().invoke(qinfer, ["plan", options.model]).exit_code == 0
        else:
            Calibration(open_model(find_source(options), options), options, tmp_path, resumable=True)
    assert re.fullmatch("Using the CPU: .*too old.*--device cpu.*", *caplog.messages)


@pytest.mark.parametrize(
    ("driver", "device", "visible"),
    [(OLD, "cpu", None), (OLD, "auto", ""), (OLD, "auto", "-1"), (None, "auto", None), (Driver(), "auto", None)],
)
def test_nothing_is_said_where_no_card_is_wanted_or_present(
    pretend, tiny, monkeypatch, caplog, driver, device, visible
):
    options = parse_options(tiny("llama"), device=device)
    pretend(driver)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with prepare_model(options):
        assert caplog.messages == []


def test_the_doctor_reports_it_as_a_fault(pretend):
    pretend(OLD)
    finding = next(each for each in examine(tune=False) if each.topic == "GPUs")
    assert (finding.is_fault, "too old" in finding.text, "driver 580" in finding.advice) == (True, True, True)


def test_under_torchrun_the_machine_with_the_fault_is_named(pretend):
    pretend(OLD)
    received = torchrun._machine(json.loads(json.dumps(asdict(this_machine()))))
    with pytest.raises(QinferError, match=r"Node 1 can use no GPU: .*too old"):
        placement.place(parse_options("model"), [Machine((Gpu("L4", 22 << 30, (8, 9)),)), received], torch.float16)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
def test_the_drivers_own_libraries_are_asked(tmp_path, monkeypatch):
    source = """
        #include <string.h>
        int nvmlInit_v2(void) { return 0; }
        int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, "550.54.15", size); return 0; }
        int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
        int cuInit(unsigned flags) { return 0; }
        int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
        int cuDeviceGetCount(int *count) { *count = 1; return 0; }
    """
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    shutil.copy(library, tmp_path / "libnvidia-ml.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert query_driver() == OLD
