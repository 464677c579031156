"""What this machine, or this container's share of it, has to offer."""

import math
import os
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def _cgroup_values(name: str, root: Path) -> list[list[str]]:
    """The words of a control file, in this process's cgroup and those above it."""
    own = Path(root, Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].split("\n")[0])
    files = [folder / name for folder in (own, *own.parents) if folder.is_relative_to(root)]
    return [file.read_text().split() for file in files if file.exists()]


def cores(root: Path = _CGROUPS) -> int:
    """Physical cores: two threads on one would only share its multipliers."""
    first_version = zip(*(_cgroup_values(f"cpu/cpu.cfs_{part}_us", root) for part in ("quota", "period")), strict=True)
    quotas = _cgroup_values("cpu.max", root) + [quota + period for quota, period in first_version]
    allowed = [math.floor(int(quota) / int(period)) for quota, period in quotas if quota not in ("max", "-1")]
    affinity = len(os.sched_getaffinity(0))
    return max(1, min(affinity, psutil.cpu_count(logical=False) or affinity, *allowed))


def free_memory(root: Path = _CGROUPS) -> int:
    """Under a cgroup's limit, the server's own processes are taken to need 1 GB."""
    limits = _cgroup_values("memory.max", root) + _cgroup_values("memory/memory.limit_in_bytes", root)
    return min([psutil.virtual_memory().available, *(int(limit) - 10**9 for (limit,) in limits if limit != "max")])


def has_nvidia_gpu(devices: Path = Path("/dev")) -> bool:
    """Whether one is present, usable or not. Hiding all cards from CUDA is the user's way to say that none is."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(devices.glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def identity() -> str:
    """Changes with the processor, the cards and their driver."""
    processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    nvidia = [*Path("/proc/driver/nvidia").glob("version"), *Path("/proc/driver/nvidia").glob("gpus/*/information")]
    stable = [line for line in processor if line.startswith(("model name", "flags", "Features", "CPU part"))]
    return "\n".join(stable + [file.read_text() for file in sorted(nvidia)])
