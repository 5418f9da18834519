"""The host's available memory, with made-up files for a container's control groups."""

import types

import pytest

from gradient_accumulator._engine.segments import host

UNLIMITED = 9223372036854771712
V1 = "cgroup cgroup rw,cpu,memory"
V2 = "cgroup2 cgroup2 rw"


def v1(limit, usage, cache=0, above=UNLIMITED):
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": f"inactive_file 1\ntotal_inactive_file {cache}\n"
        f"total_active_file {cache}\nhierarchical_memory_limit {above}",
    }


def v2(limit, usage, cache=0, high="max"):
    return {
        "memory.max": limit,
        "memory.high": high,
        "memory.current": usage,
        # `file` also counts shared memory, which can't be dropped.
        "memory.stat": f"file {usage}\ninactive_file {cache}\nactive_file {cache}",
    }


# The process's group, the mount's kind and root, each group's files, and what is left.
CASES = {
    "no limit": ("0::/a", V2, "/", {"a": v2("max", 100)}, 1000),
    "a limit above the host's": ("0::/a", V2, "/", {"a": v2(5000, 100)}, 1000),
    "a container": ("0::/", V2, "/", {"": v2(500, 100)}, 400),
    "a full page cache": ("0::/", V2, "/", {"": v2(500, 500, cache=150)}, 300),
    "throttling": ("0::/", V2, "/", {"": v2(500, 100, high=300)}, 200),
    "over the limit": ("0::/", V2, "/", {"": v2("max", 400, high=300)}, 0),
    "a fuller parent": (
        "0::/a/b",
        V2,
        "/",
        {"a": v2(800, 750), "a/b": v2(500, 100), "c": v2(1, 0)},
        50,
    ),
    "v1, no limit": ("4:cpu,memory:/a", V1, "/", {"a": v1(UNLIMITED, 9)}, 1000),
    "v1, page cache": ("4:cpu,memory:/a\n0::/", V1, "/", {"a": v1(500, 450, 100)}, 250),
    "v1, only its own part": (
        "4:cpu,memory:/docker/a/b",
        V1,
        "/docker/a",
        {"": v1(900, 100), "b": v1(500, 100)},
        400,
    ),
    "v1, a hidden parent": ("4:memory:/a", V1, "/a", {"": v1(900, 50, 0, 200)}, 150),
    "v1, another controller": ("4:cpu:/a", V1, "/", {"a": v1(500, 100)}, 1000),
}


@pytest.fixture(autouse=True)
def process(tmp_path, monkeypatch):
    memory = types.SimpleNamespace(available=1000)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr(host, "_PROCESS", tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_a_containers_limit_bounds_the_available_memory(case, tmp_path):
    groups, kind, root, files, left = CASES[case]
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    (tmp_path / "mountinfo").write_text(
        "27 1 254:0 / / rw - ext4 /dev/vda rw\n"
        f"40 27 0:36 {root} {tmp_path}/the\\040groups rw shared:9 - {kind}\n"
    )
    for group, contents in files.items():
        (directory := tmp_path / "the groups" / group).mkdir(parents=True)
        for name, text in contents.items():
            (directory / name).write_text(f"{text}\n")
    assert host.available_memory() == left


def test_a_system_without_control_groups_has_the_hosts_memory():
    assert host.available_memory() == 1000


@pytest.mark.parametrize(("told", "count"), [("2", 2), ("", 16), ("x", 16), ("0", 1)])
def test_all_workers_share_the_host_unless_their_launcher_says(
    told, count, monkeypatch
):
    monkeypatch.setattr("os.environ", {"LOCAL_WORLD_SIZE": told})
    assert host.processes(16) == count
