import pytest

from llm_python.supervisor import machine


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "3000000000"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "3000000000",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_container_s_limits_bound_threads_and_memory(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (machine.cores(tmp_path), machine.free_memory(tmp_path)) == (1, 2 * 10**9)


def test_unlimited_cgroups_bound_nothing(tmp_path):
    unbounded = machine.cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.cores(tmp_path) == unbounded
    assert machine.free_memory(tmp_path) > 0


def test_a_gpu_counts_as_present_unless_the_user_hides_it(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia3").touch()
    assert machine.has_nvidia_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not machine.has_nvidia_gpu(tmp_path)
