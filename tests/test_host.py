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
