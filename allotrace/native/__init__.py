"""The compiled parts: the recorder that runs inside the traced program, and the analysis passes."""

import os


def library_path(name: str) -> str:
    # An editable install keeps the sources and the built libraries in different folders.
    # tests/sanitize.sh puts other builds first.
    for folder in filter(None, [os.environ.get("_ALLOTRACE_LIBRARIES"), *__path__]):
        if os.path.exists(path := os.path.join(folder, f"liballotrace_{name}.so")):
            return path
    raise ImportError(f"allotrace's {name} library is not built. Install the project with pip, or run `make setup`.")
