"""Reads a pickle of plain lists, dicts, numbers and strings, and nothing else.

The standard unpickler will not do, even with every global refused: a few bytes make it fill tens of gigabytes (a
huge memo index), or overflow the C stack or hang (hashing a nested tuple). Here tuples and sets become lists, and
only strings and small integers serve as keys. pickletools.genops would only split the opcodes, and takes longer to
do that than this module takes for the whole job.
"""

import re
import struct
from typing import Any, Final

MAX_DEPTH: Final = 100
MAX_STACK: Final = 20_000_000

_MAKES_OBJECTS: Final = b"c\x93iobRPQ\x81\x92\x82\x83\x84"
_CONSTANTS: Final = {ord("N"): None, 0x88: True, 0x89: False}
# For each opcode that carries a run of bytes, how many bytes give the run's length.
_TEXTS: Final = {0x8C: 1, ord("X"): 4, 0x8D: 8, ord("U"): 1, ord("T"): 4, ord("C"): 1, ord("B"): 4, 0x8E: 8, 0x96: 8}
# Lists of shared frames are most of a snapshot.
_LONG_GETS: Final = re.compile(rb"(?:j....){1,4096}", re.DOTALL)
_U32, _I32, _F64, _GET = (struct.Struct(layout) for layout in ("<I", "<i", ">d", "<xI"))


class BadPickle(ValueError):
    """The message follows the file's name, as in "is a corrupt pickle"."""


def load_plain(data: bytes) -> Any:
    try:
        return _interpret(data)
    except (LookupError, AttributeError, TypeError, struct.error):
        raise BadPickle("is a pickle that is cut short or corrupt") from None


def _interpret(data: bytes) -> Any:
    # One flat loop, with the commonest opcodes first: a call for each would double the time.
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at = containers = 0
    while True:
        op = data[at]
        at += 1
        if op == 0x68:  # BINGET
            stack.append(memo[data[at]])
            at += 1
        elif op == 0x6A:  # LONG_BINGET
            if data[at + 4] == 0x6A and (run := _LONG_GETS.match(data, at - 1)):
                stack += [memo[index] for (index,) in _GET.iter_unpack(run[0])]
                at = run.end()
            else:
                stack.append(memo[_U32.unpack_from(data, at)[0]])
                at += 4
        elif op == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
            if len(memo) > 1000 + at // 2:
                raise BadPickle("is a corrupt pickle")
        elif op == 0x4B:  # BININT1
            stack.append(data[at])
            at += 1
        elif op == 0x28:  # MARK
            outer.append(stack)
            stack = []
            if len(outer) > MAX_DEPTH:
                raise BadPickle(f"nests more than {MAX_DEPTH} deep, which no snapshot does")
        elif op == 0x8A:  # LONG1
            end = at + 1 + data[at]
            stack.append(int.from_bytes(data[at + 1 : end], "little", signed=True))
            at = end
        elif op in b"}])\x8f\x85\x86\x87tl\x91":
            if op in b"tl\x91":  # TUPLE, LIST, FROZENSET
                items, stack = stack, outer.pop()
            else:  # an empty container, or TUPLE1 to TUPLE3
                items = [stack.pop() for _ in range(op - 0x84)][::-1] if 0x85 <= op <= 0x87 else []
            stack.append({} if op == 0x7D else items)
            containers += 1
            if containers > 1000 + at // 4:
                raise BadPickle("is little but empty or nested containers, which no snapshot is")
        elif op in b"us":  # SETITEMS, SETITEM
            items, stack = (stack, outer.pop()) if op == 0x75 else ([stack.pop(), stack.pop()][::-1], stack)
            target = stack[-1]
            for key, value in zip(items[::2], items[1::2], strict=False):
                if type(key) is str or (type(key) is int and 0 <= key < 1 << 32):
                    target[key] = value
        elif op in b"e\x90":  # APPENDS, ADDITEMS
            items, stack = stack, outer.pop()
            stack[-1].extend(items)
        elif op == 0x4A:  # BININT
            stack.append(_I32.unpack_from(data, at)[0])
            at += 4
        elif op == 0x4D:  # BININT2
            stack.append(data[at] | data[at + 1] << 8)
            at += 2
        elif op in _TEXTS:
            start = at + _TEXTS[op]
            at = start + int.from_bytes(data[at:start], "little")
            stack.append(data[start:at].decode(errors="replace"))
        elif op == 0x72:  # LONG_BINPUT
            memo[_U32.unpack_from(data, at)[0]] = stack[-1]
            at += 4
        elif op == 0x71:  # BINPUT
            memo[data[at]] = stack[-1]
            at += 1
        elif op == 0x61:  # APPEND
            item = stack.pop()
            stack[-1].append(item)
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
            if len(stack) > MAX_STACK:
                raise BadPickle(f"has a list of more than {MAX_STACK:,} items, which is the limit")
        elif op == 0x47:  # BINFLOAT
            stack.append(_F64.unpack_from(data, at)[0])
            at += 8
        elif op == 0x95:  # FRAME
            at += 8
        elif op == 0x80 and at == 1:  # PROTO
            at += 1
        elif op == 0x2E:  # STOP
            return stack[-1]
        elif op in _MAKES_OBJECTS:
            raise BadPickle("is a pickle that would run code or build objects, so it is not a PyTorch snapshot")
        else:
            raise BadPickle(f"is a corrupt pickle: byte {at - 1} is no opcode of plain data")
