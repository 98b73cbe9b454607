"""The size of a training run's trace, beside its RMM log and its PyTorch snapshot. Needs a GPU, PyTorch and RMM.

python benchmarks/trace_size.py [--steps 100]
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from recording import training_step

from allotrace.trace.loading import load_trace

FILES = {"allotrace": "trace.arrow", "RMM log": "rmm.dev0.csv", "PyTorch snapshot": "snapshot.pickle"}


def train(tool: str, steps: int) -> None:
    import torch

    if tool == "RMM log":
        import rmm
        from rmm.allocators.torch import rmm_torch_allocator

        rmm.reinitialize(pool_allocator=True, initial_pool_size=8 << 30, logging=True, log_file_name="rmm.csv")
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    if tool == "PyTorch snapshot":
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=1 << 24)
    step = training_step()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    if tool == "RMM log":
        rmm.mr.get_current_device_resource().flush()
    if tool == "PyTorch snapshot":
        torch.cuda.memory._dump_snapshot(FILES[tool])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train, options.steps)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, os.path.abspath(__file__), "--steps", str(options.steps), "--train"]
        runs = {
            tool: subprocess.Popen(
                [*command, tool], cwd=folder, env=os.environ | {"ALLOTRACE": str(int(tool == "allotrace"))}
            )
            for tool in FILES
        }
        for tool, process in runs.items():
            if process.wait():
                print(f"{tool:17} failed with status {process.returncode}")
                continue
            path = Path(folder, FILES[tool])
            events, size, packed = len(load_trace(path)), path.stat().st_size, len(gzip.compress(path.read_bytes(), 6))
            print(
                f"{tool:17}{events:10,} events{size:13,} bytes{size / events:7.1f} each{packed / events:7.1f} gzipped"
            )
    return None


if __name__ == "__main__":
    main()
