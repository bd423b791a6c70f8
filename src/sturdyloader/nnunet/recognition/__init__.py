"""Whether code that we would replace is that of a release, unedited and unpatched.

A trial on small inputs cannot show an edit that concerns only some cases. So each definition that
the code reaches must be a release's, and each live object must be the one that this
definition makes. Libraries outside `PACKAGES`, such as torch, are taken as they are.
"""

import ast
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from sturdyloader.nnunet.recognition.releases import MODULES, PACKAGES, Source
from sturdyloader.nnunet.wrappers import unwrapped

_ABSENT = object()


def edit_in(
    subject: Any, *methods: str, still_run: tuple[str, ...] = (), imports: bool = True
) -> str | None:
    """Say what is edited in a function, or in these methods of an object or class.

    That includes the helpers, constants and other methods that they use, except for the names in
    `still_run`, and for all imported names if `imports` is false. Ask before each use, as a patch
    can come at any time: that takes microseconds unless something has changed.
    """
    if not methods and not isinstance(subject, FunctionType):
        return f"a {type(subject).__name__} is in the place of a function"
    subject = unwrapped(subject)
    is_instance = bool(methods) and not isinstance(subject, type)
    key = type(subject) if is_instance else subject, methods, still_run, imports
    if key not in _inspections or not _inspections[key].is_current():
        _inspections[key] = _Inspection(*key)
    inspection = _inspections[key]
    own = getattr(subject, "__dict__", ()) if is_instance else ()
    if overridden := inspection.attributes.intersection(own):
        return f"{type(subject).__name__}.{min(overridden)} is patched"
    return inspection.edit


class _Edited(Exception):
    pass


class _Inspection:
    """One walk through the code. It notes all that it looked up, to tell when it is out of date."""

    def __init__(
        self, subject: Any, methods: tuple[str, ...], still_run: tuple[str, ...], imports: bool
    ) -> None:
        self._still_run, self._imports = still_run, imports
        self._lookups: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[tuple[Any, str]] = set()
        self.attributes: set[str] = set()  # of the class, which an instance could override
        self.edit: str | None = None
        try:
            for name in methods:
                self._attribute(subject, name)
                if name not in self.attributes:
                    raise _Edited(f"{subject.__name__} has no method {name}")
            if not methods:
                name = self._field(subject, "__code__").co_name
                self._definition(_module(subject.__globals__.get("__name__"), name), name, subject)
        except _Edited as error:
            self.edit = str(error)

    def is_current(self) -> bool:
        return all(look_up() is found for look_up, found in self._lookups)

    def _entry(self, names: Mapping[str, Any], name: str) -> Any:
        return self._note(functools.partial(names.get, name, _ABSENT))

    def _field(self, owner: Any, name: str) -> Any:
        return self._note(functools.partial(getattr, owner, name, _ABSENT))

    def _note(self, look_up: Callable[[], Any]) -> Any:
        self._lookups.append((look_up, found := look_up()))
        return found

    def _is_new(self, owner: Any, name: str) -> bool:
        is_new = (owner, name) not in self._seen and name not in self._still_run
        self._seen.add((owner, name))
        return is_new

    def _attribute(self, kind: type, name: str) -> None:
        if not self._is_new(kind, name):
            return
        for cls in self._field(kind, "__mro__"):
            live, member = self._entry(vars(cls), name), f"{cls.__qualname__}.{name}"
            if live is _ABSENT and not _is_followed(cls.__module__):
                continue
            source = _source(module := _module(cls.__module__, member))
            _require_released(source, cls.__qualname__)
            if live is not _ABSENT or member in source.definitions:
                self.attributes.add(name)
                self._definition(module, member, live, kind)
                if "super" not in _names_in(source.definitions[member]):
                    return

    def _global(self, module: ModuleType, name: str) -> None:
        if not self._is_new(module, name):
            return
        definitions = _source(module).definitions
        statement = definitions.get(name)
        is_imported = isinstance(statement or definitions.get("*"), ast.Import | ast.ImportFrom)
        if is_imported and not self._imports:
            return
        live = self._entry(vars(module), name)
        if statement is not None or live is not _ABSENT:  # otherwise it is a local or a builtin
            self._definition(module, name, live)

    def _definition(self, module: ModuleType, name: str, live: Any, kind: Any = None) -> None:
        source = _source(module)
        if name in source.definitions or not source.definitions:
            _require_released(source, name)
        statement = source.definitions.get(name)
        if isinstance(statement, ast.FunctionDef):
            is_same = self._is_function(module, statement, live)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            is_same = self._is_import(module, statement, live)
        else:
            is_same = isinstance(statement, ast.Assign) and _is_literal(statement.value, live)
        if not is_same:
            raise _Edited(f"{name} is patched")
        if isinstance(statement, ast.FunctionDef):
            for each in _names_in(statement):
                self._global(module, each)
            for each in _attributes_in(statement) if kind else ():
                self._attribute(kind, each)

    def _is_function(self, module: ModuleType, statement: ast.FunctionDef, live: Any) -> bool:
        for _ in statement.decorator_list:
            if isinstance(live, FunctionType) and _package_of(live) != "torch":
                return False
            live = live.fget if type(live) is property else getattr(live, "__wrapped__", None)
        live = unwrapped(live)
        if not isinstance(live, FunctionType) or live.__globals__ is not vars(module):
            return False
        written, defaults = statement.args.defaults, self._field(live, "__defaults__") or ()
        return (
            self._field(live, "__code__") == _source(module).code_of(statement)
            and len(written) == len(defaults)
            and all(
                _is_literal(node, value)
                for node, value in zip(written, defaults, strict=True)
                if isinstance(node, ast.Constant)
            )
        )

    def _is_import(
        self, module: ModuleType, statement: ast.Import | ast.ImportFrom, live: Any
    ) -> bool:
        (alias,) = statement.names
        if isinstance(statement, ast.Import):
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            return unwrapped(live) is sys.modules.get(name) and not _is_followed(name)
        relative = "." * statement.level + (statement.module or "")
        origin = importlib.util.resolve_name(relative, module.__package__)
        if live is not getattr(sys.modules.get(origin), alias.name, None):
            return False
        if _is_followed(origin):
            self._global(sys.modules[origin], alias.name)
            return True
        makers = origin.partition(".")[0], *sys.stdlib_module_names
        return not isinstance(live, FunctionType) or _package_of(unwrapped(live)) in makers


_inspections: dict[tuple[Any, tuple[str, ...], tuple[str, ...], bool], _Inspection] = {}


def _is_followed(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES or module in MODULES


def _package_of(function: FunctionType) -> str:
    """`functools.wraps` copies `__module__`, but not this."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _module(name: Any, wanted: str) -> ModuleType:
    if name not in sys.modules or not _is_followed(name):
        raise _Edited(f"{wanted} comes from {name}")
    return sys.modules[name]


@functools.cache
def _source(module: ModuleType) -> Source:
    return Source(module.__name__, str(getattr(module, "__file__", "")))


def _require_released(source: Source, name: str) -> None:
    if not source.definitions:
        raise _Edited(f"the source of {name} cannot be read")
    if not source.is_released(name):
        raise _Edited(f"{name} differs from known releases")


def _is_literal(node: ast.expr, live: Any) -> bool:
    with contextlib.suppress(ValueError):
        value = ast.literal_eval(node)
        return type(value) is type(live) and bool(value == live)
    return False


def _nodes_in(function: Any) -> Iterator[ast.AST]:
    for statement in getattr(function, "body", ()):
        yield from ast.walk(statement)


def _names_in(function: ast.stmt) -> list[str]:
    return [node.id for node in _nodes_in(function) if isinstance(node, ast.Name)]


def _attributes_in(function: ast.stmt) -> list[str]:
    return [
        node.attr
        for node in _nodes_in(function)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()")
    ]
