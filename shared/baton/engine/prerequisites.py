"""What a GPU needs beside Baton's packages: a driver that suits torch, and a C compiler.

It imports only the standard library, so it answers at once, and before anything is installed.
"""

import ctypes
import logging
import os
import runpy
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from baton.errors import SetupError

log = logging.getLogger(__name__)

DEFAULT_CUDA = 13  # of the torch that pip installs
FIRST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
OLDEST_CHIP = 8  # Ampere, the first with bfloat16
PCI_DEVICES = Path("/sys/bus/pci/devices")

_NO_DEVICE = 100  # from cuInit, also when CUDA_VISIBLE_DEVICES hides them all
_CAPABILITY_MAJOR = 75  # a CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    memory: int
    capability: int  # the major number


@dataclass(frozen=True)
class Driver:
    cuda: int  # the newest major version that it runs
    status: int  # of cuInit
    gpus: tuple[Gpu, ...]


def ask_driver() -> Driver | None:
    """As torch does, so CUDA_VISIBLE_DEVICES and MIG count the same way. It opens no context."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count, device, major = (ctypes.c_int() for _ in range(4))
    cuda.cuDriverGetVersion(ctypes.byref(version))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    gpus, size = [], ctypes.c_size_t()
    for index in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        gpus.append(Gpu(size.value, major.value))
    return Driver(version.value // 1000, status, tuple(gpus))


def torch_cuda() -> int | None:
    """The major version of CUDA that torch is built for, or will be. None for a CPU build."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return DEFAULT_CUDA
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def why_cpu(driver: Driver | None) -> str | None:
    """Why a GPU that is in this machine will stay idle, where that may be on purpose."""
    if driver is None and any(map(_is_nvidia_gpu, PCI_DEVICES.glob("*"))):
        return (
            "this machine has an NVIDIA GPU, but no libcuda.so.1: install its driver, "
            "or give the container the GPU"
        )
    if driver and driver.gpus and torch_cuda() is None:
        return "this machine has a GPU, but its torch is a CPU build: install a CUDA build"
    return None


def driver_problem(driver: Driver | None) -> str | None:
    """Why a CUDA build of torch cannot use the GPUs."""
    wanted = torch_cuda()
    if driver is None or wanted is None or driver.status == _NO_DEVICE:
        return None
    if driver.status:
        return f"the NVIDIA driver does not start (CUDA error {driver.status}): see nvidia-smi"
    if driver.cuda < wanted:
        newer = f"{FIRST_DRIVER[wanted]} or later" if wanted in FIRST_DRIVER else "a newer one"
        return (
            f"torch is built for CUDA {wanted}, and the NVIDIA driver runs CUDA {driver.cuda} at "
            f"most: upgrade the driver to {newer}, or install a torch for CUDA {driver.cuda}"
        )
    if driver.gpus and all(gpu.capability < OLDEST_CHIP for gpu in driver.gpus):
        return f"the kernels need a GPU of compute capability {OLDEST_CHIP}.0 (Ampere) or later"
    return None


@cache
def usable_gpus() -> tuple[Gpu, ...]:
    """Refuses GPUs that cannot work, and warns of those that will stay idle."""
    driver = ask_driver()
    if problem := driver_problem(driver):
        raise SetupError(
            f"Cannot use the GPU, since {problem}. To use the CPU, set CUDA_VISIBLE_DEVICES=''."
        )
    if reason := why_cpu(driver):
        log.warning("Only the CPU can be used, since %s.", reason)
    return driver.gpus if driver and not reason else ()


def missing_tools() -> list[str]:
    """Of those with which Triton builds its launchers, looked for as it does."""
    caches = Path(os.environ.get("TRITON_CACHE_DIR", "~/.triton/cache")).expanduser()
    if any(caches.glob("*/cuda_utils*.so")):
        return []  # an image may hold what they built, and not the tools
    missing = []
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        missing.append("a C compiler (apt install gcc)")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_path("include", scheme)]
    for variable in "CPATH", "C_INCLUDE_PATH":  # where the compiler itself also looks
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        missing.append(f"Python.h (apt install python3.{sys.version_info.minor}-dev)")
    return missing


def require_tools() -> None:
    if missing := missing_tools():
        raise SetupError(f"To compile its GPU kernels, Baton needs {' and '.join(missing)}.")


def put_ninja_on_path() -> None:
    """FlashInfer brings ninja and calls it by name, which fails unless the venv is activated."""
    if not shutil.which("ninja"):
        folders = os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")
        os.environ["PATH"] = os.pathsep.join(folders)


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    except OSError:  # a sandbox may list devices and hide their files
        return False
    return vendor.startswith("0x10de") and kind.startswith("0x03")


if __name__ == "__main__":  # from scripts/install, ahead of gigabytes of packages
    try:
        if usable_gpus():
            require_tools()
    except SetupError as error:
        sys.exit(str(error))
