import os

import pytest

from ckptbench import host

V2 = {
    "proc/self/cgroup": "0::/pod/job",
    "sys/fs/cgroup/pod/job/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": "5000",
    "sys/fs/cgroup/pod/memory.current": "3000",
    "sys/fs/cgroup/pod/memory.stat": "active_file 100\ninactive_file 400",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 100\ntotal_inactive_file 400",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_a_containers_limits_hold_and_its_page_cache_counts_as_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.available_memory_bytes(tmp_path) == 2500
    assert host.usable_cpus(tmp_path) == 0.5


def test_a_gpu_with_no_driver_and_the_numa_nodes_are_read_from_the_kernel(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not host.has_nvidia_card(tmp_path)
    (card := tmp_path / "sys/bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    for name, text in {"vendor": "0x10de", "class": "0x030200", "numa_node": "1"}.items():
        (card / name).write_text(f"{text}\n")
    (tmp_path / f"sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/node3").mkdir(
        parents=True
    )
    assert host.has_nvidia_card(tmp_path)
    assert (host.numa_node_of(card), host.numa_nodes(tmp_path)) == (1, [3])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not host.has_nvidia_card(tmp_path)
