"""Findings that the user has chosen not to see."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli

from allotrace.analysis.findings.finding import KINDS, Finding, Severity
from allotrace.errors import UserError
from allotrace.trace.stacks import Frame


@dataclass(frozen=True)
class Suppression:
    kind: str = "*"
    stack: str = "*"  # a glob for a frame's function, file, or file:line
    source: str = field(default="", compare=False)  # the file that it is written in

    def __str__(self) -> str:
        globs = [f"{key} = {glob!r}" for key, glob in (("kind", self.kind), ("stack", self.stack)) if glob != "*"]
        return ", ".join(globs or ["kind = '*'"]) + (f" in {self.source}" if self.source else "")

    def matches(self, finding: Finding) -> bool:
        frames = (frame for op in finding.ops for frame in op.stack)
        return fnmatchcase(finding.kind, self.kind) and (self.stack == "*" or any(map(self._matches_frame, frames)))

    def _matches_frame(self, frame: Frame) -> bool:
        places = (frame.file, f"{frame.file}:{frame.line}", frame.module)
        in_place = any(fnmatchcase(place, pattern) for place in places for pattern in (self.stack, f"*/{self.stack}"))
        return in_place or fnmatchcase(frame.function, self.stack)


@dataclass(frozen=True)
class Policy:
    """What to hide, and what fails."""

    suppressions: tuple[Suppression, ...] = ()
    fail_on: Severity | None = Severity.WARNING  # None never fails

    def apply(self, findings: Iterable[Finding]) -> tuple[list[Finding], int]:
        """The findings to show, and how many were suppressed."""
        findings = list(findings)
        shown = [finding for finding in findings if not any(rule.matches(finding) for rule in self.suppressions)]
        return shown, len(findings) - len(shown)

    def unused(self, findings: Sequence[Finding]) -> list[Suppression]:
        """Those that match none of these findings. One that outlives its bug would hide the next."""
        return [rule for rule in self.suppressions if not any(map(rule.matches, findings))]

    def fails(self, finding: Finding) -> bool:
        return self.fail_on is not None and finding.severity.is_at_least(self.fail_on)


def policy_files(files: Iterable[Path] = (), start: Path | None = None) -> list[Path]:
    """The files that `load_policy` reads."""
    start = start or Path.cwd()
    projects = [path for folder in (start, *start.parents) if os.path.isfile(path := folder / "pyproject.toml")]
    return [*projects[:1], *files]


def load_policy(files: Sequence[Path] = (), fail_on: str | None = None, start: Path | None = None) -> Policy:
    """From `[tool.allotrace]` in the nearest pyproject.toml at or above `start`, then `files`, then `fail_on`."""
    suppressions: list[Suppression] = []
    threshold: Severity | None = Severity.WARNING
    for path in policy_files(files, start):
        table = _read(path)
        entries = table.get("suppress", [])
        if unknown := table.keys() - {"suppress", "fail-on"} or ({"suppress"} if not isinstance(entries, list) else ()):
            raise UserError(
                f"{path}: cannot use {min(unknown)!r}. allotrace takes `fail-on` and `[[suppress]]` tables."
            )
        suppressions += [_suppression(entry, path) for entry in entries]
        threshold = _threshold(table["fail-on"], f"{path}: fail-on") if "fail-on" in table else threshold
    return Policy(tuple(suppressions), threshold if fail_on is None else _threshold(fail_on, "--fail-on"))


def _read(path: Path) -> dict[str, Any]:
    try:
        document = tomli.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error
    is_project = path.name == "pyproject.toml" or "tool" in document
    tool = document.get("tool", {})
    table = (tool.get("allotrace", {}) if isinstance(tool, dict) else tool) if is_project else document
    if not isinstance(table, dict):
        raise UserError(f"{path}: [tool.allotrace] must be a table.")
    return table


def _suppression(entry: Any, path: Path) -> Suppression:
    is_valid = isinstance(entry, dict) and all(isinstance(value, str) for value in entry.values())
    if not is_valid or entry.keys() - {"kind", "stack", "reason"} or not entry.keys() & {"kind", "stack"}:
        raise UserError(
            f"{path}: a suppression has a `kind`, a `stack` or both, and may have a `reason`; not {entry!r}."
        )
    rule = Suppression(entry.get("kind", "*"), entry.get("stack", "*"), str(path))
    if not any(fnmatchcase(kind, rule.kind) for kind in KINDS):
        raise UserError(f"{path}: no finding is of kind {rule.kind!r}. The kinds are {', '.join(KINDS)}.")
    return rule


def _threshold(word: object, where: str) -> Severity | None:
    if word not in (*Severity, "never"):
        raise UserError(f"{where} is {word!r}, and must be error, warning, note or never.")
    return None if word == "never" else Severity(str(word))
