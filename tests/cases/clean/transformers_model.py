"""Correct: a small GPT-2 is trained for a few steps and then generates with a KV cache."""
# expect: nothing
import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=2048, bos_token_id=0, eos_token_id=None)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler()
for _ in range(12):
    tokens = torch.randint(2048, (4, 128)).pin_memory().cuda(non_blocking=True)
    with torch.autocast("cuda", torch.float16):
        loss = model(tokens, labels=tokens).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
text = model.eval().generate(tokens[:, :8], max_new_tokens=40, do_sample=True, top_k=20, pad_token_id=0)
print("result: right" if text.shape == (4, 48) else "result: WRONG")
