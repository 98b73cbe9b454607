"""Makes a trace's metadata from the notes that the recorder left in its journal."""

import os
from collections.abc import Iterable
from typing import Any

from allotrace.trace.metadata import Device, Meta, Pool
from allotrace.units import format_bytes
from allotrace.version import __version__


def meta_from_notes(notes: Iterable[tuple[str, str]]) -> Meta:
    """Raises ValueError for a note that makes no sense."""
    meta = Meta(ordered=False, versions={"allotrace": __version__})
    devices: dict[int, Device] = {}
    for key, value in notes:
        match key.split(".", 2):
            case ["run"]:
                meta.run, meta.launch = value.partition("-")[0], value.rpartition("-")[2]  # see hooks/environment.py
            case ["host" | "worker" as name]:
                setattr(meta, name, value)
            case ["pid" | "ended" as name]:
                setattr(meta, name, int(value))
            case ["command"]:
                meta.command = value.removesuffix("\0").split("\0")
            case ["ordered"]:
                meta.ordered = True
            case ["deep" | "kernels" as name]:
                setattr(meta, name, True)
            case ["late"]:
                meta.from_start = False
            case ["notice"] if value not in meta.notices:
                meta.notices.append(value)
            case ["pool"]:
                library, kind = value.split(" ", 1)
                meta.pools.append(Pool(library, kind))
            case ["version", name]:
                meta.versions[name] = value
            case ["setting", name]:
                meta.settings[name] = value
            case ["device", index, name] if name in vars(default := Device(int(index))):
                kind_of = type(getattr(default, name))
                setattr(
                    devices.setdefault(default.index, default), name, kind_of(value if kind_of is str else int(value))
                )
    meta.devices = [devices[index] for index in sorted(devices)]
    return Meta.from_json(meta.to_json())  # whatever the reader of a trace would refuse is refused now


def add_header(meta: Meta, header: Any) -> None:
    meta.started = int(header["started"])
    meta.complete = bool(header["sealed"]) and not header["error"]
    if header["error"]:
        cause = os.strerror(int(header["error"]))
        meta.notices.append(f"the journal could not grow ({cause}), and {header['lost']:,} later events were lost.")
    if header["cap"] and header["before_cut"]:
        meta.from_start, meta.is_cut = False, True
        meta.notices.append(
            f"the size cap of {format_bytes(int(header['cap']))} dropped the first {header['before_cut']:,} "
            "events, but for the blocks, streams and ranges that they left. Findings and peaks cover the rest."
        )
