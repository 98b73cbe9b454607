"""Made these files, with PyTorch 2.11: profile_step.py MODE FOLDER. Each MODE.truth.json has PyTorch's counters.

`expandable` and `async` were run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True and backend:cudaMallocAsync.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

mode, out = sys.argv[1:]
model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 1000)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def step():
    with record_function("forward"):
        batch = torch.randn(2048, 1024, device="cuda")
        loss = model(batch).square().mean()
    with record_function("backward"):
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def extras():
    side = torch.cuda.Stream()
    shared = torch.zeros(30 << 20, dtype=torch.uint8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        own = shared + 1
    shared.record_stream(side)
    del shared, own
    pinned = torch.zeros(1 << 20, pin_memory=True)
    pinned.cuda()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    kept = torch.empty(50 << 20, dtype=torch.uint8, device="cuda")
    with suppress(torch.OutOfMemoryError):
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    return kept


if mode.startswith("rank"):
    torch.cuda.memory._record_memory_history(stacks="python")
    scratch = torch.empty((1 + int(mode[4:])) * 100 << 20, dtype=torch.uint8, device="cuda")
step()
torch.cuda.synchronize()
torch.cuda.reset_peak_memory_stats()
before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
if mode.startswith("rank"):
    step()
    kept = extras()
    torch.cuda.memory._dump_snapshot(f"{out}/{mode}_memory_snapshot.pickle")
    snapshot = torch.cuda.memory._snapshot()
    Path(f"{out}/{mode}.html").write_text(torch.cuda._memory_viz.trace_plot(snapshot))
else:
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with profile(activities=activities, profile_memory=mode != "no_memory", with_stack=mode == "stacks") as profiler:
        step()
        step()
        kept = extras() if mode != "no_memory" else None
    profiler.export_chrome_trace(f"{out}/{mode}.pt.trace.json.gz")
truth = {
    "torch": torch.__version__,
    "before": before,
    "peak_allocated": torch.cuda.max_memory_allocated(),
    "peak_requested": torch.cuda.memory_stats().get("requested_bytes.all.peak"),
    "peak_reserved": torch.cuda.max_memory_reserved(),
    "after": (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()),
}
Path(f"{out}/{mode}.truth.json").write_text(json.dumps(truth))
