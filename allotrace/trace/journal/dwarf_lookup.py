"""A script that looks addresses up in binaries' debug information, with the `symbolic` library.

It is a process of its own because `allotrace.record` writes its trace inside the traced program, which must not get
that library's imports, nor the memory that a large binary's index takes.

stdin is a JSON list of `[binary, [address, ...]]`. For each binary, one line of stdout is a JSON list with each
address's `[file, line, symbol]` frames, innermost first; or a string that says why the binary cannot be read.
"""

import json
import sys


def look_up(binary: str, addresses: list[int]) -> list[list[tuple[str, int, str]]]:
    from symbolic.debuginfo import Archive

    # By descriptor, because the library takes only paths that are UTF-8.
    with open(binary, "rb") as file:
        index = next(Archive.open(f"/dev/fd/{file.fileno()}").iter_objects()).make_symcache()
    return [
        [(frame.full_path, frame.line, frame.symbol) for frame in index.lookup(address) if frame.line]
        for address in addresses
    ]


if __name__ == "__main__":
    for request in json.load(sys.stdin):
        try:
            print(json.dumps(look_up(*request)), flush=True)
        except Exception as error:
            print(json.dumps(str(error) or repr(error)), flush=True)
