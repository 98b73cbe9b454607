"""Findings as SARIF 2.1.0, which code scanning services read."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Final
from urllib.parse import quote

from allotrace.analysis.findings.finding import Finding, Operation
from allotrace.analysis.model.call_sites import users_frames
from allotrace.terminal import printable
from allotrace.trace.stacks import Frame
from allotrace.version import __version__

SCHEMA: Final = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_SITES_KEY: Final = "allotraceSites/v1"
MEANINGS: Final = {
    "use-after-free": "A block is used after it was freed.",
    "free-race": "A block is released while another stream may still use it.",
    "alloc-race": "A use is not ordered after the block's stream-ordered allocation.",
    "data-race": "Two unordered accesses overlap, and one writes.",
    "out-of-bounds": "A copy, memset or prefetch leaves its block.",
    "uninitialized-read": "A copy reads bytes that nothing wrote.",
    "invalid-free": "A free is repeated, or has the wrong pointer, size or deallocator.",
    "invalid-prefetch": "A prefetch is of memory that cannot be prefetched.",
    "invalid-handle": "A stream or event is destroyed, or belongs to another device.",
    "invalid-capture": "A call that a stream capture forbids, or that invalidated one.",
    "host-pointer": "A kernel is given host memory that the device cannot reach.",
    "ignored-error": "A call failed and the program went on.",
    "device-fault": "A kernel faulted on the device.",
    "leak": "A call site's live bytes keep growing.",
    "out-of-memory": "A request for memory failed for good.",
}


def to_sarif(findings: Sequence[Finding], limits: Sequence[str], trace: Path, is_whole: bool = True) -> dict[str, Any]:
    """A finding with no line of source is placed at `trace`, since scanners refuse a result that has no place."""
    locations = _Locations(next((up for up in (Path.cwd(), *Path.cwd().parents) if (up / ".git").exists()), Path.cwd()))
    kinds = sorted({finding.kind for finding in findings})
    rules = [{"id": kind, "shortDescription": _message(MEANINGS.get(kind, kind))} for kind in kinds]
    notifications = [{"level": "note", "message": _message(limit)} for limit in limits]
    results = [_result(finding, kinds.index(finding.kind), locations, trace) for finding in findings]
    _add_line_hashes(results)
    run = {
        "tool": {"driver": {"name": "allotrace", "version": __version__, "rules": rules}},
        "originalUriBaseIds": {"SRCROOT": {"uri": locations.root.as_uri().rstrip("/") + "/"}},
        "invocations": [{"executionSuccessful": is_whole, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    return {"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}


def _add_line_hashes(results: list[dict[str, Any]]) -> None:
    """GitHub reads only this fingerprint, and makes one alert of results that share it. So equal ones are numbered."""

    def line(result: dict[str, Any]) -> int:
        return int(result["locations"][0]["physicalLocation"].get("region", {}).get("startLine", 0))

    seen: Counter[str] = Counter()
    for result in sorted(results, key=line):
        fingerprints = result["partialFingerprints"]
        seen[digest := fingerprints[_SITES_KEY][:16]] += 1
        fingerprints["primaryLocationLineHash"] = f"{digest}:{seen[digest]}"


def _message(*lines: str) -> dict[str, str]:
    """Braces would be placeholders, and `[text](target)` a link."""
    text = "\n".join(map(printable, lines))
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _result(finding: Finding, rule: int, locations: "_Locations", trace: Path) -> dict[str, Any]:
    sites = [(op, frame) for op in finding.ops if (frame := locations.site_of(op))]
    located = [locations.location(frame) | {"message": _message(f"{op.role}: {op.description}")} for op, frame in sites]
    # Without line numbers, so that an edit further up the file does not make a new alert.
    identity = [finding.kind, finding.cause, [(op.role, Path(f.file).name, f.function) for op, f in sites[:2]]]
    return {
        "ruleId": finding.kind,
        "ruleIndex": rule,
        "level": finding.severity.value,
        "message": _message(finding.message, *finding.details, *([f"Fix: {finding.fix}"] if finding.fix else [])),
        "locations": located[:1] or [locations.location(Frame(str(trace.absolute()), 0, ""))],
        "relatedLocations": [location | {"id": number} for number, location in enumerate(located[1:], 1)],
        "stacks": [
            {
                "message": _message(f"{op.role}, event {op.event}"),
                "frames": [{"location": locations.location(frame)} for frame in op.stack],
            }
            for op in finding.ops
            if op.stack
        ],
        "occurrenceCount": finding.count,
        "partialFingerprints": {_SITES_KEY: hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]},
        "properties": {key: value for key, value in finding.to_json().items() if key in ("cause", "processes")},
    }


class _Locations:
    """Gives files as a scanner wants them: from the root of the checkout, wherever the program ran."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._relative: dict[str, str | None] = {}

    def site_of(self, op: Operation) -> Frame | None:
        frames = [frame for frame in users_frames(op.stack) or op.stack if frame.line > 0]
        return next((frame for frame in frames if self._in_checkout(frame.file)), frames[0] if frames else None)

    def location(self, frame: Frame) -> dict[str, Any]:
        if relative := self._in_checkout(frame.file):
            artifact = {"uri": quote(relative, errors="replace"), "uriBaseId": "SRCROOT"}
        else:
            uri = quote(frame.file or "unknown", errors="replace")
            artifact = {"uri": f"file:///{uri.lstrip('/')}" if uri.startswith("/") else uri}
        region = {"region": {"startLine": frame.line}} if frame.line > 0 else {}
        function = {"logicalLocations": [{"fullyQualifiedName": printable(frame.function)}]} if frame.function else {}
        return {"physicalLocation": {"artifactLocation": artifact, **region}, **function}

    def _in_checkout(self, file: str) -> str | None:
        if file not in self._relative:
            path = PurePosixPath(file)
            if ".." in path.parts:
                self._relative[file] = None
            elif path.is_relative_to(self.root):
                self._relative[file] = str(path.relative_to(self.root))
            else:
                # The longest ending of the path that names a file here. A library's file is never taken for one.
                parts = path.parts[path.is_absolute() :] if users_frames((Frame(file, 1, ""),)) else ()
                endings = ("/".join(parts[start:]) for start in range(max(len(parts) - 32, 0), len(parts)))
                self._relative[file] = next((end for end in endings if os.path.isfile(self.root / end)), None)
        return self._relative[file]
