"""Correct: two models and their optimizers on two streams."""
# expect: nothing
import torch

streams = [torch.cuda.Stream() for _ in range(2)]
models = [torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).cuda() for _ in streams]
recurrent = torch.nn.LSTM(128, 128, 2, batch_first=True, bidirectional=True).cuda()
optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
main = torch.cuda.current_stream()
for step in range(12):
    shared = torch.randn(8, 16 + step, 128, device="cuda")
    losses = []
    for stream, model, optimizer in zip(streams, models, optimizers, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            loss = torch.cat([model(shared), shared], 1).transpose(0, 1).sort(dim=-1).values.sum(1).var()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        # Work on the main stream comes and goes meanwhile, and leaves its addresses on the thread's stack.
        recurrent(shared * 2)[0].sum().backward()
        torch.linalg.svdvals(shared[0]).cumsum(0).topk(3)
    for stream, loss in zip(streams, losses, strict=True):
        main.wait_stream(stream)
        loss.record_stream(main)
    total = torch.stack(losses).sum()
    if step == 6:
        torch.cuda.empty_cache()
print("result: right" if total.isfinite() else "result: WRONG")
