"""Fills in what the settings leave to the model and the machine."""

import os
from pathlib import Path

from llm_python.contract.errors import SetupError
from llm_python.contract.messages import Device, Setup
from llm_python.contract.settings import Settings, cache_folder
from llm_python.supervisor import machine
from llm_python.text.record import limits_of, read_record

REFERENCE_KERNELS = "bulkhead_kernels.reference"
_TUNED_KERNELS = {"cpu": "bulkhead_kernels.cpu", "cuda": "bulkhead_kernels.cuda"}
_EXACT_KERNELS = {"bulkhead_kernels.cuda": "bulkhead_kernels.cuda.exact"}
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}


def decide_setup(settings: Settings, record_folder: Path) -> Setup:
    record = read_record(record_folder)
    device: Device = "cuda" if settings.gpu_ids or machine.has_nvidia_gpu() else "cpu"
    if settings.device != "auto":
        device = settings.device
    kernels = REFERENCE_KERNELS if settings.disable_custom_kernels else settings.kernels or _TUNED_KERNELS[device]
    if settings.deterministic and kernels == REFERENCE_KERNELS:
        raise SetupError(
            "deterministic is set, but the plain torch ops that would run here round differently under load"
        )
    limits = limits_of(record, settings)
    return Setup(
        record=str(record_folder),
        device=device,
        gpu_ids=settings.gpu_ids or tuple(range(settings.workers)),
        ranks=settings.ranks,
        dtype=settings.dtype,
        kernels=_EXACT_KERNELS.get(kernels, kernels) if settings.deterministic else kernels,
        vocabulary=record.vocabulary,
        context=limits.max_total_tokens,
        needed_tokens=settings.max_total_tokens or (settings.max_input_tokens or 1) + 1,
        pool_tokens=settings.max_batch_total_tokens,
        step_tokens=settings.max_batch_prefill_tokens or _STEP_TOKENS[device],
        prefix_caching=not settings.no_prefix_caching,
        cuda_memory_fraction=settings.cuda_memory_fraction,
        host_memory=machine.free_memory() // settings.replicas,
        sequences=settings.max_concurrent_requests,
        deterministic=settings.deterministic,
        quantize=settings.quantize,
        replicas=settings.replicas,
        threads=1 if device == "cuda" else _threads_per_rank(settings.workers),
        speculate=settings.speculate,
    )


def _threads_per_rank(workers: int) -> int:
    """A kernel waits for its slowest thread, so where cores are many, one is left to tritonserver."""
    cores = machine.cores()
    return int(os.environ.get("NUMBA_NUM_THREADS") or max(1, (cores - (cores >= 8)) // workers))


def worker_environment(setup: Setup) -> dict[str, str]:
    threads = str(setup.threads)
    defaults = {
        "NUMBA_CACHE_DIR": str(cache_folder("kernels")),
        "TRITON_CACHE_DIR": str(cache_folder("triton")),
        "NUMBA_THREADING_LAYER_PRIORITY": "omp tbb workqueue",
        # Otherwise glibc hands each step's large activations back to the kernel, and faults them in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
        "GOMP_SPINCOUNT": "100000",  # outlasts the Python between two steps, since waking a thread costs more
        "OPENBLAS_NUM_THREADS": "1",
    }
    return defaults | dict(os.environ) | {"NUMBA_NUM_THREADS": threads, "OMP_NUM_THREADS": threads}
