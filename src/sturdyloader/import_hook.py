"""Patching modules, whether they are imported already or later. It imports next to nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Patch = Callable[[ModuleType], None]


def patch_now_and_on_import(patch_for: Callable[[str], Patch | None]) -> None:
    if not any(getattr(finder, "patch_for", None) is patch_for for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(patch_for))
        for name, module in list(sys.modules.items()):
            if module is not None and (patch := patch_for(name)):
                patch(module)


class _Finder:
    """Has each module that has a patch patched as soon as it has been executed."""

    def __init__(self, patch_for: Callable[[str], Patch | None]) -> None:
        self.patch_for = patch_for
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._asking or (patch := self.patch_for(name)) is None:
            return None
        import importlib.util

        self._asking.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, patch)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any, patch: Patch) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._patch(module)
