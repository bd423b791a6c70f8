"""The definitions in a module's source, and whether each is that of a release."""

import ast
import base64
import copy
import functools
import hashlib
import importlib.metadata
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

TABLE = Path(__file__).with_name("releases.json")  # written by tools/record_releases.py
PACKAGES = "nnunetv2", "batchgeneratorsv2", "acvl_utils", "totalsegmentator"
MODULES = ("batchgenerators.augmentations.utils",)  # whose package is otherwise taken as it is


class Source:
    """A file that cannot be read or compiled has no definitions."""

    def __init__(self, module: str, path: str) -> None:
        self._module, self._path = module, Path(path)
        self.definitions: dict[str, ast.stmt] = {}
        try:
            self._text = self._path.read_bytes()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the import has shown them
                self._code = compile(self._text, path, "exec", dont_inherit=True)
                self.definitions = definitions_in(self._text)
        except (OSError, SyntaxError, ValueError):
            pass

    def is_released(self, name: str) -> bool:
        if name not in self.definitions:
            return False
        known = _table()["digests"].get(self._module, "").split()
        return digest(name, self.definitions[name]) in known or self._is_as_installed

    def code_of(self, function: ast.FunctionDef) -> CodeType | None:
        line = min([function.lineno, *(each.lineno for each in function.decorator_list)])
        place = function.name, line
        return next(
            (c for c in _nested(self._code) if (c.co_name, c.co_firstlineno) == place), None
        )

    @functools.cached_property
    def _is_as_installed(self) -> bool:
        """For releases that the table lacks: whether the file is that of a wheel from an index.

        A RECORD describes whatever was installed. So it proves nothing for a clone, which has
        `direct_url.json`, nor for a wheel that was built from one and kept a known version.
        """
        package = self._module.partition(".")[0]
        folders = [folder for folder in self._path.parents if folder.name == package]
        found = hashlib.sha256(self._text).digest()
        recorded = "sha256", base64.urlsafe_b64encode(found).rstrip(b"=").decode()
        paths = [str(folder.parent) for folder in folders]
        try:
            return any(
                file.hash and (file.hash.mode, file.hash.value) == recorded
                for installed in importlib.metadata.distributions(name=package, path=paths)
                if re.fullmatch(r"[\d.]+", installed.version)
                and installed.version not in _table()["versions"][package].split()
                and installed.read_text("direct_url.json") is None
                for file in installed.files or ()
                if file.name == self._path.name
            )
        except Exception:  # damaged metadata
            return False


def definitions_in(text: bytes) -> dict[str, ast.stmt]:
    """Return the statement that binds each name. A class's members are apart, as `Class.name`."""
    return dict(_bindings(ast.parse(text).body, ""))


def digest(name: str, statement: ast.stmt) -> str:
    """It is the same on every Python, and whatever the layout, comments and docstrings."""
    return hashlib.sha256(json.dumps([name, _plain(statement)]).encode()).hexdigest()[:12]


def _bindings(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.stmt]]:
    for statement in body:
        part: Any = copy.copy(statement)
        if isinstance(statement, ast.FunctionDef):
            yield prefix + statement.name, statement
        elif isinstance(statement, ast.ClassDef):
            part.body = []
            yield prefix + statement.name, part
            yield from _bindings(statement.body, f"{prefix}{statement.name}.")
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                part = copy.copy(statement)
                part.names = [alias]
                yield prefix + (alias.asname or alias.name.partition(".")[0]), part
        elif isinstance(statement, ast.Assign):
            names = [target.id for target in statement.targets if isinstance(target, ast.Name)]
            yield from ((prefix + name, statement) for name in names)


def _plain(node: Any) -> Any:
    """`ast.dump` differs between versions of Python, which add fields that are empty here."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _plain(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {name: value for name, value in fields.items() if value}]
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@functools.cache
def _table() -> Any:
    return json.loads(TABLE.read_bytes())
