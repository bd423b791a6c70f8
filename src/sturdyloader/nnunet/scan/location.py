"""Finding a preprocessed nnU-Net data set by its id, name or folder."""

import os
from pathlib import Path

from sturdyloader.nnunet.scan.findings import ScanUsageError


def locate(target: str) -> Path:
    if os.path.isdir(target):
        return Path(target).resolve()
    home = os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
    if not home or not os.path.isdir(home):
        state = f"names {home}, which is not a folder" if home else "is not set"
        raise ScanUsageError(
            f"{target!r} is neither a folder nor module:callable, and it cannot be looked up as an "
            f"nnU-Net data set, because nnUNet_preprocessed {state}."
        )
    if target.isdecimal():
        patterns = (f"{kind}{int(target):03}_*" for kind in ("Dataset", "Task"))
        found = [path for pattern in patterns for path in Path(home).glob(pattern)]
    else:
        found = [Path(home, target)] if target else []
    found = sorted(path.resolve() for path in found if path.is_dir())
    if len(found) != 1:
        names = ", ".join(path.name for path in found or sorted(Path(home).iterdir())) or "nothing"
        problem = "fits several data sets" if found else "is not a data set"
        raise ScanUsageError(f"{target!r} {problem} in {home}. Choose from: {names}.")
    return found[0]


def is_called(root: Path, name: str) -> bool:
    """Tell whether nnU-Net comes to `root` by this name, which may be that of a link."""
    homes = root.parent, os.environ.get("nnUNet_preprocessed", root.parent)  # noqa: SIM112
    return any(os.path.realpath(Path(home, name)) == str(root) for home in homes)
