"""Files of JSON, and pages that embed a snapshot: finds out which kind each is, and hands it to its reader."""

import base64
import binascii
import re
from typing import Any, Final

import msgspec

from allotrace.errors import TraceError
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.importers.profiler_trace import import_profile
from allotrace.trace.importers.safe_pickle import BadPickle, load_plain
from allotrace.trace.importers.torch_snapshot import MAX_BYTES, snapshot_to_trace
from allotrace.trace.trace import Trace

_TIMELINE_ADVICE: Final = "Give the same profile's export_chrome_trace file, or a PyTorch snapshot"
_EMBEDDED: Final = re.compile(r"""base64["']?\s*:\s*["']([A-Za-z0-9+/=]*)(["'])?""")
_LONE_SURROGATE: Final = re.compile(r"\\udc(?<!\\ud[89ab]..\\udc)(?<!\\\\udc)[0-9a-f]{2}")
"""How Python's JSON spells a byte of a file name that is not UTF-8. msgspec refuses it."""


class SummaryError(TraceError):
    """The file is what `summary --json` printed. `diff` can use its `text`."""

    text: str


def import_json(source: InputStream) -> Trace:
    text = _LONE_SURROGATE.sub("?", _read_text(source))
    # Parsed, each container takes some 60 bytes.
    if text.count("[") + text.count("{") > 1000 + len(text) // 8:
        raise TraceError(f"{source.path} is little but empty or nested containers, which no trace or snapshot is.")
    try:
        return _import_document(text, source)
    except BadPickle as error:
        raise TraceError(f"{source.path} {error}.") from None
    except RecursionError:
        raise TraceError(f"{source.path} nests far deeper than any trace or snapshot does.") from None
    except msgspec.DecodeError as error:
        problem = "is cut short" if source.is_cut or "truncated" in str(error) else f"is not valid JSON: {error}"
        raise TraceError(f"{source.path} {problem}.") from None


def _import_document(text: str, source: InputStream) -> Trace:
    path, document = source.path, _split(text)
    if isinstance(document, list):
        first = _split(document[0]) if document and bytes(document[0])[:1] in b"[{" else {}
        if isinstance(first, list):
            raise TraceError(
                f"{path} is torch.profiler's memory timeline, which has totals and no addresses. {_TIMELINE_ADVICE}."
            )
        if "total_size" in first:
            return snapshot_to_trace(msgspec.json.decode(text), len(text))
        if "ph" in first:
            return import_profile({"traceEvents": msgspec.Raw(text)}, path)
    elif "traceEvents" in document:
        return import_profile(document, path)
    elif document.keys() & {"segments", "device_traces"}:
        return snapshot_to_trace(msgspec.json.decode(text), len(text))
    elif "peak_live_bytes" in document and "sites" not in document:
        error = SummaryError(f"{path} is a saved summary, which only `allotrace diff` takes. Give the trace itself.")
        error.text = text
        raise error
    elif document.keys() & {"findings", "runs", "results", "fits", "sites"}:
        raise TraceError(f"{path} is JSON with a command's results. Give the trace that they came from.")
    raise TraceError(f"{path} is JSON, but neither a torch.profiler trace nor a PyTorch snapshot.")


def _split(text: str | msgspec.Raw) -> dict[str, msgspec.Raw] | list[msgspec.Raw]:
    """The outermost members, left unparsed: most of a profile is of no use here."""
    kinds: Any = dict[str, msgspec.Raw] | list[msgspec.Raw]
    members: dict[str, msgspec.Raw] | list[msgspec.Raw] = msgspec.json.decode(text, type=kinds)
    return members


def import_page(source: InputStream) -> Trace:
    """A page of torch.cuda._memory_viz, such as `trace_plot` writes, holds the snapshot's pickle in base64."""
    path, text = source.path, _read_text(source)
    if "Memory Timeline HTML" in source.text_head:
        raise TraceError(f"{path} is a picture of torch.profiler's memory timeline. {_TIMELINE_ADVICE}.")
    embedded = _EMBEDDED.findall(text.partition("local_files")[2])
    if len(embedded) != 1:
        held = f"{len(embedded):,} snapshots" if embedded else "no PyTorch snapshot"
        raise TraceError(f"{path} is an HTML page that holds {held}. Give a trace, or one page that trace_plot wrote.")
    encoded, closing_quote = embedded[0]
    try:
        data = base64.b64decode(encoded) if closing_quote else b""
        return snapshot_to_trace(load_plain(data), len(data))
    except binascii.Error as error:
        raise TraceError(f"the snapshot in {path} is corrupt: {error}.") from None
    except BadPickle as error:
        raise TraceError(f"the snapshot in {path} {error}.") from None


def _read_text(source: InputStream) -> str:
    return source.read_all(MAX_BYTES, "JSON or a page").decode(source.encoding, "replace")
