"""What a start says about a driver, a torch or a compiler that will not do."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from baton.engine import prerequisites
from baton.engine.devices import choose_device
from baton.engine.prerequisites import Driver, Gpu, missing_tools, usable_gpus
from baton.errors import SetupError
from baton_launcher.machine import survey

L4, T4 = Gpu(22 << 30, 8), Gpu(15 << 30, 7)
NEEDS_GCC = pytest.mark.skipif(not shutil.which("gcc"), reason="builds a stand-in for the driver")

# The five calls of CUDA's driver API that Baton makes, for two GPUs.
LIBCUDA = """
#include <stddef.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index + 1; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)device << 35; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 7 + device : -1;
    return 0;
}
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def machine(driver, torch_cuda=13):
        monkeypatch.setattr(prerequisites, "ask_driver", lambda: driver)
        monkeypatch.setattr(prerequisites, "torch_cuda", lambda: torch_cuda)

    monkeypatch.setattr(prerequisites, "PCI_DEVICES", tmp_path)
    usable_gpus.cache_clear()
    yield machine
    usable_gpus.cache_clear()


@NEEDS_GCC
def test_the_driver_is_asked_for_its_version_and_each_gpu(tmp_path):
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=LIBCUDA, text=True, check=True)
    ask = f"import sys; sys.path[:0] = {sys.path}; import {prerequisites.__name__} as p;"
    command = [sys.executable, "-c", ask + "print(p.ask_driver())"]
    answer = subprocess.check_output(command, env={"LD_LIBRARY_PATH": tmp_path}, text=True)
    assert answer.strip() == repr(Driver(12, 0, (Gpu(32 << 30, 8), Gpu(64 << 30, 9))))


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        (
            Driver(12, 0, (L4,)),
            "upgrade the driver to 580 or later, or install a torch for CUDA 12",
        ),
        (Driver(13, 803, ()), r"does not start \(CUDA error 803\)"),
        (Driver(13, 0, (T4,)), "compute capability 8.0"),
    ],
)
def test_a_gpu_that_cannot_work_is_refused_and_not_left_for_the_cpu(machine, driver, message):
    machine(driver)
    for start in choose_device, survey:
        with pytest.raises(SetupError, match=message):
            start("auto")
        start("cpu")


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "gpus"),
    [(Driver(13, 0, (L4,)), 12, (L4,)), (Driver(12, 100, ()), 13, ()), (None, 13, ())],
)
def test_a_newer_driver_a_hidden_gpu_and_no_gpu_need_no_word(
    machine, caplog, driver, torch_cuda, gpus
):
    machine(driver, torch_cuda)
    assert usable_gpus() == gpus
    assert not caplog.text


def test_a_cpu_build_of_torch_beside_a_gpu_is_warned_of(machine, caplog):
    machine(Driver(13, 0, (L4,)), torch_cuda=None)
    assert usable_gpus() == ()
    assert "its torch is a CPU build" in caplog.text


def test_a_gpu_without_a_driver_is_warned_of(machine, caplog, tmp_path):
    machine(None)
    (card := tmp_path / "0000:01:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert usable_gpus() == ()
    assert "no libcuda.so.1" in caplog.text


def test_missing_tools_are_named_unless_their_work_is_cached(machine, monkeypatch, tmp_path):
    machine(Driver(13, 0, (L4,)))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(SetupError, match=r"needs a C compiler .* and Python\.h"):
        survey("auto")
    (tmp_path / "Python.h").touch()
    assert missing_tools() == ["a C compiler (apt install gcc)"]
    (tmp_path / "KEY").mkdir()
    (tmp_path / "KEY/cuda_utils.cpython-311-x86_64-linux-gnu.so").touch()
    assert missing_tools() == []


def test_the_environments_ninja_is_found_without_activating_it(monkeypatch, tmp_path):
    (tmp_path / "ninja").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: {"scripts": str(tmp_path)}[name])
    prerequisites.put_ninja_on_path()
    assert shutil.which("ninja") == str(tmp_path / "ninja")
