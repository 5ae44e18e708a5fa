"""The files follow the kernel's manuals for cgroup v1, cgroup v2 and /proc."""

import os

import pytest

from kernelyard.app import pool


def v1(quota):
    return {"cpu.cfs_quota_us": f"{quota}\n", "cpu.cfs_period_us": "100000\n"}


def v2(quota):
    return {"cpu.max": f"{quota} 100000\n"}


@pytest.fixture
def process(monkeypatch, tmp_path):
    """The process sees 96 cores, and the test's own `proc` folder."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(96), raising=False)
    monkeypatch.setattr(pool, "_THIS_PROCESS", tmp_path / "proc")


@pytest.mark.parametrize(
    ("membership", "mounted", "folders", "cores"),
    [
        ("0::/", "/", {".": v2(200000)}, 2),
        ("0::/", "/", {".": v2(150000)}, 2),
        ("0::/", "/", {".": v2(1000)}, 1),
        ("0::/", "/", {".": v2("max")}, 96),
        ("0::/", "/", {".": v2(20000000)}, 96),
        ("0::/", "/", {".": {"cpu.max": ""}}, 96),
        ("0::/pod/app", "/", {"pod": v2(200000), "pod/app": v2("max")}, 2),
        ("0::/pod/app", "/", {"pod": v2(800000), "pod/app": v2(300000), "other": v2(1000)}, 3),
        ("4:cpu,cpuacct:/docker/a\n3:cpuset:/\n0::/", "/docker/a", {".": v1(200000)}, 2),
        ("4:cpu,cpuacct:/unit\n3:cpuset:/", "/", {".": v1(-1), "unit": v1(400000)}, 4),
        ("4:cpu:/", "/", {".": v1(-1)}, 96),
    ],
)
def test_a_pool_keeps_to_the_tightest_quota(process, write, tmp_path, membership, mounted, folders, cores):
    filesystem = "cgroup2 cgroup2 rw" if membership.startswith("0") else "cgroup cgroup rw,cpu,cpuacct"
    write("proc/cgroup", f"{membership}\n")
    write(
        "proc/mountinfo",
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"35 22 0:30 {mounted} {tmp_path}/cgroup ro,nosuid shared:9 - {filesystem}\n",
    )
    for folder, files in folders.items():
        for name, text in files.items():
            write(f"cgroup/{folder}/{name}", text)
    assert pool.usable_cores() == pool.Pool().threads == cores


def test_a_system_with_no_cgroups_uses_every_core(process):
    assert pool.usable_cores() == 96
