"""Correct: DistributedDataParallel and collectives over NCCL, which has streams and a watchdog thread of its own."""
# expect: nothing
import os
import tempfile

os.environ["NCCL_SOCKET_IFNAME"] = "lo"
import torch
import torch.distributed as dist

dist.init_process_group("nccl", f"file://{tempfile.mkdtemp()}/store", rank=0, world_size=1, device_id=torch.device(0))
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)), torch.nn.BatchNorm1d(512)).cuda(), bucket_cap_mb=1
)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    loss = model(torch.randn(32, 512, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    gathered = torch.empty(4096, device="cuda")
    work = dist.all_gather_into_tensor(gathered, torch.ones(4096, device="cuda"), async_op=True)
    dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
    work.wait()
print("result: right" if gathered.sum() == 4096 else "result: WRONG")
dist.destroy_process_group()
