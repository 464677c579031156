"""Claims the device that was chosen. A GPU that cannot be used stops the start; there is no falling back."""

import ctypes
from typing import Any

import torch

from llm_python.contract.errors import SetupError
from llm_python.contract.messages import Setup

_OR_CPU = "To run without the GPU, set device to cpu."

# What cuInit returns, from the CUresult enumeration of the CUDA driver API.
_DRIVER_FAULTS = {
    34: "libcuda is the toolkit's stub, not the driver's; take the stubs folder off LD_LIBRARY_PATH",
    46: "the GPU is busy in an exclusive compute mode; end the process that holds it",
    100: "the driver sees no device; check CUDA_VISIBLE_DEVICES, and that the container was given a GPU",
    101: "CUDA_VISIBLE_DEVICES names a device that does not exist, or one twice",
    802: "the system is not ready; on NVSwitch machines, start nvidia-fabricmanager",
    803: "libcuda and the kernel's driver differ in version; reboot, or remove the image's cuda-compat libraries",
    804: "the image's forward-compatibility libraries do not support this card; remove them, or update the driver",
    999: "the driver reports an unknown error; reload the nvidia_uvm module, or reboot",
}


def check_driver(driver: Any, runtime: str | None) -> None:
    """`driver` is libcuda, and `runtime` the CUDA version that torch was built for."""
    if runtime is None:
        raise SetupError(f"this torch was built without CUDA; install a CUDA build of it. {_OR_CPU}")
    status, version = driver.cuInit(0), ctypes.c_int()
    if status:
        fault = _DRIVER_FAULTS.get(status, "see CUresult in the CUDA driver's documentation")
        raise SetupError(f"the CUDA driver failed to start, with error {status}: {fault}. {_OR_CPU}")
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major < int(runtime.split(".")[0]):  # within a major version, a newer runtime runs on an older driver
        raise SetupError(
            f"the NVIDIA driver runs CUDA up to {major}.{minor}, but torch needs {runtime}; update the driver, or "
            f"install a torch built for CUDA {major}. {_OR_CPU}"
        )


def claim_device(setup: Setup, rank: int) -> torch.device:
    if setup.device == "cpu":
        return torch.device("cpu")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise SetupError(
            f"libcuda.so.1 cannot be loaded; install the NVIDIA driver, or run the container with --gpus. {_OR_CPU}"
        ) from None
    check_driver(driver, torch.version.cuda)
    cards = torch.cuda.device_count()
    if max(setup.gpu_ids) >= cards:
        raise SetupError(
            f"the ranks need the GPUs {list(setup.gpu_ids)}, but {cards} are visible; change num_shard or gpu_ids"
        )
    device = torch.device("cuda", setup.gpu_ids[rank])
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise SetupError(f"torch cannot run on {device} ({error}); install a build for this card. {_OR_CPU}") from None
    return device
