"""The driver check, on the codes in NVIDIA's own bindings and the version encoding that its driver API documents."""

from types import SimpleNamespace

import pytest
from cuda.bindings.driver import CUresult

from llm_python.contract.errors import SetupError
from llm_python.worker.device import check_driver


def libcuda(status=CUresult.CUDA_SUCCESS, major=13, minor=0):
    def version(pointer):
        pointer._obj.value = 1000 * major + 10 * minor
        return 0

    return SimpleNamespace(cuInit=lambda flags: int(status), cuDriverGetVersion=version)


@pytest.mark.parametrize(
    ("status", "cure"),
    [
        (CUresult.CUDA_ERROR_STUB_LIBRARY, "stubs folder"),
        (CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE, "exclusive"),
        (CUresult.CUDA_ERROR_NO_DEVICE, "sees no device"),
        (CUresult.CUDA_ERROR_INVALID_DEVICE, "does not exist"),
        (CUresult.CUDA_ERROR_SYSTEM_NOT_READY, "fabricmanager"),
        (CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "differ in version"),
        (CUresult.CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE, "forward-compatibility"),
        (CUresult.CUDA_ERROR_UNKNOWN, "nvidia_uvm"),
        (CUresult.CUDA_ERROR_OUT_OF_MEMORY, "error 2: see CUresult"),
    ],
)
def test_each_failure_of_the_driver_is_named_with_its_cure(status, cure):
    with pytest.raises(SetupError, match=f"{cure}.*set device to cpu"):
        check_driver(libcuda(status), "13.0")


def test_a_driver_must_be_of_the_runtime_s_major_version_or_later():
    for major, minor in ((12, 2), (13, 0)):
        check_driver(libcuda(major=major, minor=minor), "12.8")
    with pytest.raises(SetupError, match=r"runs CUDA up to 12\.4, but torch needs 13\.0; update the driver"):
        check_driver(libcuda(major=12, minor=4), "13.0")


def test_a_torch_without_cuda_is_named():
    with pytest.raises(SetupError, match="built without CUDA"):
        check_driver(libcuda(), None)
