"""Makes a trace's metadata from the notes that the recorder left in its journal."""

from collections.abc import Iterable

from allotrace.trace.metadata import Device, Meta, Pool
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
            case ["deep"]:
                meta.deep = True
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
    return meta
