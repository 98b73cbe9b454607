"""Finds the models and optimizers that a program runs, and records their modules' names and their tensors' roles."""

import struct
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from allotrace.hooks import native
from allotrace.hooks.facts.inspection import attributes, class_name, entries, is_a, thread_stacks, variables
from allotrace.hooks.facts.recorder import recorder
from allotrace.hooks.facts.torch_layout import Torch

WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""What torch.compile, FSDP and checkpointing put between a module and its name."""

_ROLE = struct.Struct("<Qi")


class Models:
    """It holds only weak references, so nothing lives longer for it."""

    def __init__(self, torch: Torch) -> None:
        self._torch = torch
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._roots: dict[int, weakref.ref[Any]] = {}
        self._optimizers: dict[int, weakref.ref[Any]] = {}

    def name_running_modules(self) -> None:
        for stack in thread_stacks():
            outer = ""
            for depth, frame in enumerate(stack):
                if frame.f_code is not self._torch.call_code or not (arguments := variables(frame)):
                    continue
                module = arguments[0][1]
                if not recorder().allotrace_is_module_named(id(module)):
                    name = f"{outer}.{class_name(module)}" if outer else self._variable(module, stack[:depth])
                    self._roots[id(module)] = weakref.ref(module)
                    self._record_model(module, name, set(), {})
                outer = self._names[id(module)][1]

    def find_roles(self, others: Iterable[object] = ()) -> None:
        """Names are recorded again too, so that they outlive a size cap's cut. `others` may be any objects."""
        for stack in thread_stacks():
            for frame in stack:
                if frame.f_code is self._torch.step_code:
                    others = [*others, *dict(variables(frame)).get("args", ())[:1]]
        for other in others:
            if is_a(other, self._torch.optimizer):
                self._optimizers[id(other)] = weakref.ref(other)
        self._names = {key: entry for key, entry in self._names.items() if entry[0]() is not None}
        seen: set[int] = set()
        owners: dict[int, int] = {}
        for root in reversed(_alive(self._roots)):  # a whole model that is called after its parts comes first
            self._record_model(root, self._names[id(root)][1], seen, owners)
        for optimizer in _alive(self._optimizers):
            self._record_optimizer(attributes(optimizer), owners)
        for other in others:
            if is_a(other, self._torch.parameter) and id(other) not in owners:
                self._record_parameter(other, 0)

    def _record_model(self, module: object, name: str, seen: set[int], owners: dict[int, int]) -> None:
        if id(module) in seen or not is_a(module, self._torch.module):
            return
        seen.add(id(module))
        known = self._names.get(id(module))
        if not known or known[0]() is not module:
            known = weakref.ref(module, partial(recorder().allotrace_forget_module, id(module))), name
        self._names[id(module)] = known[0], name
        number, own = recorder().allotrace_name_module(id(module), native.encode(name)), attributes(module)
        for _, parameter in entries(own.get("_parameters")):
            if is_a(parameter, self._torch.tensor) and id(parameter) not in owners:
                owners[id(parameter)] = number
                self._record_parameter(parameter, number)
        for _, buffer in entries(own.get("_buffers")):
            self._record("buffers", buffer, number)
        for key, child in entries(own.get("_modules")):
            if type(key) is str:
                self._record_model(child, name if key in WRAPPERS else f"{name}.{key}", seen, owners)

    def _record_optimizer(self, own: dict[str, Any], owners: dict[int, int]) -> None:
        for group in _items(own.get("param_groups")):
            for parameter in _items(dict.get(group, "params") if is_a(group, dict) else None):
                if is_a(parameter, self._torch.tensor) and id(parameter) not in owners:
                    self._record_parameter(parameter, 0)
        for parameter, state in entries(own.get("state")):
            for _, value in entries(state):
                for tensor in (value, *_items(value)):
                    self._record("optimizer", tensor, owners.get(id(parameter), 0))

    def _record_parameter(self, parameter: object, module: int) -> None:
        self._record("parameters", parameter, module)
        self._record("gradients", self._torch.gradient(parameter), module)

    def _record(self, role: str, tensor: object, module: int) -> None:
        for address in self._torch.addresses(tensor):
            native.add_record("roles", [role], _ROLE.pack(address, module))

    def _variable(self, module: object, callers: list[FrameType]) -> str:
        """What the program calls the module, as `model` or `trainer.model`; failing that, its class."""
        named = [pair for frame in callers for pair in variables(frame)]
        named[:0] = entries(callers[0].f_globals) if callers else []
        named += entries(callers[-1].f_globals) if callers else []
        named = [(name, value) for name, value in named if type(name) is str and not name.startswith("_")]
        for name, value in named:
            if value is module and name not in ("self", "module"):
                return name
        for name, value in named:
            for key, member in () if value is module else _members(value):
                if member is module and type(key) is str:
                    return key if name == "self" else f"{name}.{key}"
        return class_name(module)


def _members(value: object) -> Iterator[tuple[Any, Any]]:
    own = {} if is_a(value, type) else attributes(value)
    yield from entries(own)
    yield from entries(dict.get(own, "_modules"))


def _items(value: Any) -> list[Any]:
    return list(value) if type(value) is list or type(value) is tuple else []


def _alive(references: dict[int, weakref.ref[Any]]) -> list[Any]:
    """Forgets the rest."""
    found = {key: reference() for key, reference in references.items()}
    for key in [key for key, value in found.items() if value is None]:
        del references[key], found[key]
    return list(found.values())
