"""Correct: a model is sharded over one rank, and computes in bfloat16."""
# expect: nothing
import torch
import torch.distributed as dist
from kit import print_roles
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.cuda.set_device(0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True), 3)
for part in (*model.layers, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad(set_to_none=False)
    model(torch.randn(16, 256, 512, device="cuda")).square().mean().backward()
    optimizer.step()
print_roles(model, optimizer)
dist.destroy_process_group()
