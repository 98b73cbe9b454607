"""Another process, which is not recorded, holds most of the card."""
# expect: out-of-memory
# cause: other-process
# alone: yes
import os
import subprocess
import sys

import cupy as cp

tenth = cp.cuda.runtime.memGetInfo()[0] // 10
hog = f"import cupy; held = cupy.cuda.runtime.malloc({9 * tenth}); print(flush=True); input()"
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
with subprocess.Popen([sys.executable, "-c", hog], env={**os.environ, "ALLOTRACE": "0"}, **pipes) as other:
    other.stdout.readline()
    if "--fixed" in sys.argv:
        other.communicate(b"\n")
    array = cp.empty(2 * tenth, cp.uint8)  # culprit
print("result: right")
