"""Says why Qt could not open a window. Qt itself blames libxcb-cursor0, whatever the cause."""

import re
import shutil
import subprocess
from pathlib import Path


def missing_libraries(plugin: Path) -> list[str]:
    if not shutil.which("ldd"):
        return []
    listing = subprocess.run(["ldd", plugin], capture_output=True, text=True, check=False).stdout
    return list(dict.fromkeys(re.findall(r"(\S+) => not found", listing)))


def debian_package(library: str) -> str:
    """Debian names a package after its library: libxcb-icccm.so.4 is in libxcb-icccm4."""
    name, _, version = library.lower().replace("libglib-", "libglib").partition(".so.")
    return f"{name}{'-' if name[-1].isdigit() else ''}{version}"


def why_no_window(messages: list[str], plugins: Path) -> str:
    """`messages` are Qt's, and `plugins` is the folder of its platform plugins."""
    for platform in re.findall(r'Could not load the Qt platform plugin "([\w-]+)"', " ".join(messages)):
        if missing := missing_libraries(plugins / f"libq{platform}.so"):
            packages = " ".join(map(debian_package, missing))
            return f"this machine lacks {', '.join(missing)}. On Debian or Ubuntu: apt install {packages}."
    cause = next(message for message in messages if "xcb-cursor0" not in message)
    return f"{cause.rstrip('.')}. Check the display."
