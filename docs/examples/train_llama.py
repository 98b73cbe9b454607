"""Trains a small Llama on a card that is too small for it, unless it is given --checkpoint."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.cuda.set_per_process_memory_fraction(6.5 * 2**30 / torch.cuda.mem_get_info()[1])  # as on a smaller card
config = LlamaConfig(
    vocab_size=32000, hidden_size=768, intermediate_size=2048, num_hidden_layers=8, num_attention_heads=12
)
model = LlamaForCausalLM(config).cuda()
if "--checkpoint" in sys.argv:
    model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    tokens = torch.randint(32000, (16, 512), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
