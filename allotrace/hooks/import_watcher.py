"""Runs a function as soon as a module has been imported, and leaves no sign of that on the module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class ImportWatcher:
    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[ModuleType], None]] = {}
        self.on_any_import: Callable[[], object] | None = None

    def after(self, name: str, action: Callable[[ModuleType], None]) -> None:
        if module := sys.modules.get(name):
            action(module)
        else:
            self._waiting[name] = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self.on_any_import:
            self.on_any_import()
        if name not in self._waiting:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                self._wrap_loader(spec)
                return spec
        return None

    def _wrap_loader(self, spec: ModuleSpec) -> None:
        loader = spec.loader
        if loader is None or isinstance(loader, type) or not hasattr(loader, "__dict__"):
            return
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            # A loader may be shared by several modules.
            if module.__name__ != spec.name:
                return execute(module)
            vars(loader).pop("exec_module", None)
            execute(module)
            if action := self._waiting.pop(spec.name, None):
                action(module)
            return None

        vars(loader)["exec_module"] = exec_module


watcher = ImportWatcher()
