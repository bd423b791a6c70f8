"""Reading the kernel's and systemd's settings from the files under `root`."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

_NO_LIMIT = 1 << 60  # cgroup v1 spells it as a number near 2**63


def read(root: Path) -> dict[str, Any]:
    groups = _Groups(root)
    memory = groups.numbers("memory", "memory.limit_in_bytes") + groups.numbers("", "memory.max")
    return {
        "cgroup": 1 if "memory" in groups.paths else 2 if "" in groups.paths else None,
        "memory_limit": min((limit for limit in memory if limit < _NO_LIMIT), default=None),
        "oom_kills_group": 1 in groups.numbers("", "memory.oom.group"),
        "cpu_quota": min(_cpu_quotas(groups), default=None),
        "cgroup_processes": min(
            groups.numbers("pids", "pids.max") + groups.numbers("", "pids.max"), default=None
        ),
        "max_map_count": _number(root / "proc/sys/vm/max_map_count"),
        "remove_ipc": _removes_ipc(root),
    }


class _Groups:
    def __init__(self, root: Path) -> None:
        self._mount = root / "sys/fs/cgroup"
        self.paths: dict[str, PurePosixPath] = {}  # by controller, which is "" in v2
        for line in _text(root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            self.paths.update(
                dict.fromkeys(controllers.split(","), PurePosixPath(path.lstrip("/")))
            )

    def folders(self, controller: str) -> list[Path]:
        """This process's group and those above it, whose limits apply too."""
        path = self.paths.get(controller)
        parts = () if path is None else (path, *path.parents)
        return [self._mount / controller / part for part in parts]

    def numbers(self, controller: str, name: str) -> list[int]:
        values = (_number(folder / name) for folder in self.folders(controller))
        return [value for value in values if value is not None]


def _cpu_quotas(groups: _Groups) -> list[float]:
    pairs = [_text(folder / "cpu.max").split() for folder in groups.folders("")]
    for folder in groups.folders("cpu"):
        pairs.append([_text(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")])
    valid = [pair for pair in pairs if len(pair) == 2 and all(map(str.isdecimal, pair))]
    return [int(quota) / int(period) for quota, period in valid if int(period)]


def _removes_ipc(root: Path) -> bool:
    if not (root / "run/systemd/system").is_dir():
        return False
    homes = [root / home / "systemd" for home in ("usr/lib", "run", "etc")]
    main = next((text for home in homes[::-1] if (text := _text(home / "logind.conf"))), "")
    additions = {path.name: path for home in homes for path in home.glob("logind.conf.d/*.conf")}
    text = "\n".join([main, *(_text(path) for _, path in sorted(additions.items()))])
    # Distributions differ in the default, which the main file shows in a comment.
    values = re.findall(r"^\s*RemoveIPC\s*=\s*(\w+)", text, re.MULTILINE)
    values = values or re.findall(r"^#RemoveIPC=(\w+)", main, re.MULTILINE) or ["yes"]
    return values[-1].lower() in ("yes", "true", "on", "1")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None
