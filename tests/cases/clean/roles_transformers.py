"""Correct: a Llama with frozen embeddings is trained under autocast, and prints what its tensors really take."""
# expect: nothing
import torch
from kit import print_roles
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=8192, hidden_size=512, intermediate_size=1408, num_hidden_layers=3, num_attention_heads=8)
model = LlamaForCausalLM(config).cuda()
model.model.embed_tokens.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad(set_to_none=False)
    tokens = torch.randint(8192, (8, 512), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
print_roles(model, optimizer)
