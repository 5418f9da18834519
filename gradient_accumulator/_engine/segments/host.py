"""How much the host has room for, in its memory and on its disk."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")
# Where torchrun, Open MPI and MPICH say how many processes they start on each host.
_LOCAL_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


class _Names(NamedTuple):
    """What one version of Linux's control groups calls its figures."""

    limits: tuple[str, ...]
    usage: str
    # The page cache counts in the usage, but gives way to any other use.
    cache: tuple[str, ...]


# By the type of the file system. The first version also gives the least of the limits
# above a group, which a container can't see otherwise.
_VERSIONS = {
    "cgroup": _Names(
        ("memory.limit_in_bytes", "hierarchical_memory_limit"),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Names(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file"),
    ),
}


def processes(workers: int) -> int:
    """How many share this host: all the workers, unless their launcher says."""
    counts = (os.environ.get(name, "") for name in _LOCAL_COUNTS)
    return max(1, next(map(int, filter(str.isdecimal, counts)), workers))


def available_memory() -> int:
    """The bytes that can be had with no swapping, and within a container's limit."""
    return max(0, min([psutil.virtual_memory().available, *_left_in_groups()]))


def disk_directory() -> str | None:
    """A directory for temporary files that isn't itself held in memory."""
    mounts = psutil.disk_partitions(all=True)
    kinds = {mount.mountpoint.rstrip(os.sep) + os.sep: mount.fstype for mount in mounts}
    for directory in (tempfile.gettempdir(), "/var/tmp"):
        path = os.path.realpath(directory) + os.sep
        mount = max(filter(path.startswith, kinds), key=len, default="")
        is_usable = os.access(path, os.W_OK | os.X_OK)
        if is_usable and kinds.get(mount) not in ("tmpfs", "ramfs"):
            return directory
    return None


def _left_in_groups() -> Iterator[int]:
    """What is left of each limit on this process. psutil knows of none of them."""
    for group, names in _control_groups():
        figures = {x: _text(group / x).strip() for x in (*names.limits, names.usage)}
        figures |= dict(map(str.split, _text(group / "memory.stat").splitlines()))
        # A group with no limit has "max" there, or no such file.
        numbers = {name: int(x) for name, x in figures.items() if x.isdecimal()}
        cache = sum(numbers.get(name, 0) for name in names.cache)
        used = max(0, numbers.get(names.usage, 0) - cache)
        yield from (numbers[name] - used for name in names.limits if name in numbers)


def _control_groups() -> Iterator[tuple[Path, _Names]]:
    """The directory of this process's group, and of each that it is nested in."""
    paths = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    for line in _text(_PROCESS / "mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or "memory" in options):
            # A container may have only its own part of the tree mounted.
            root, mount = map(_unescaped, fields[3:5])
            path = paths[kind]
            inner = path.relative_to(root).parts if path.is_relative_to(root) else ()
            for depth in range(len(inner) + 1):
                yield Path(mount, *inner[:depth]), _VERSIONS[kind]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _text(path: Path) -> str:
    """Is empty for a file that is missing or closed to us, as on other systems."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
