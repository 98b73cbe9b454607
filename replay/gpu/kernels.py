"""The kernels of a replay, as PTX, which the driver compiles."""

from typing import Final

TOUCHED: Final = 8
"""How many pointers the stand-in for a launch takes."""

TAG: Final = 0xA110_7ACE
"""The upper half of every word that `stamp` writes."""

HEADER: Final = ".version 7.0\n.target sm_60\n.address_size 64\n"

# Reads a byte through each pointer that is not null, which is enough to fault a managed page in.
TOUCH: Final = (
    f".visible .entry touch({', '.join(f'.param .u64 p{index}' for index in range(TOUCHED))}) {{\n"
    "  .reg .b64 at; .reg .b32 byte; .reg .pred given;\n"
    + "".join(
        f"  ld.param.u64 at, [p{index}]; setp.ne.u64 given, at, 0; @given ld.volatile.global.u8 byte, [at];\n"
        for index in range(TOUCHED)
    )
    + "  ret;\n}\n"
)

HOLD: Final = """.visible .entry hold(.param .u64 nanoseconds) {
  .reg .b64 now, end; .reg .pred early;
  ld.param.u64 end, [nanoseconds]; mov.u64 now, %globaltimer; add.u64 end, end, now;
AGAIN:
  mov.u64 now, %globaltimer; setp.lt.u64 early, now, end; @early bra AGAIN;
  ret;
}
"""


def _over_words(name: str, body: str) -> str:
    """A kernel of one block that runs `body` for each 8-byte word `at` from `start` to `stop`."""
    return f""".visible .entry {name}(.param .u64 start, .param .u64 stop, .param .u64 argument) {{
  .reg .b64 at, end, given, step, word, upper; .reg .b32 index; .reg .pred done, tagged;
  ld.param.u64 at, [start]; ld.param.u64 end, [stop]; ld.param.u64 given, [argument];
  mov.u32 index, %tid.x; mad.wide.u32 at, index, 8, at; mov.u32 index, %ntid.x; mul.wide.u32 step, index, 8;
NEXT:
  setp.ge.u64 done, at, end; @done ret;
  {body}
  add.u64 at, at, step; bra NEXT;
}}
"""


STAMP: Final = _over_words("stamp", "st.global.u64 [at], given;")

# Copies any tag it finds to the word that its last argument points at.
PROBE: Final = _over_words(
    "probe",
    f"ld.global.u64 word, [at]; shr.u64 upper, word, 32; setp.eq.u64 tagged, upper, {TAG:#x};\n"
    "  @tagged st.global.u64 [given], word;",
)

PTX: Final = HEADER + TOUCH + HOLD + STAMP + PROBE
