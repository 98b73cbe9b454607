"""A capture forks to two side streams, and joins only one of them."""
# expect: invalid-capture
# says: joined
import torch
from kit import FIXED, N, verdict

x, y = torch.zeros(N, device="cuda"), torch.zeros(N, device="cuda")
graph, left, right = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
with torch.cuda.graph(graph):
    main = torch.cuda.current_stream()
    left.wait_stream(main)
    right.wait_stream(main)
    with torch.cuda.stream(left):
        x += 1  # culprit
    with torch.cuda.stream(right):
        y += 1
    main.wait_stream(right)
    if FIXED:
        main.wait_stream(left)
graph.replay()
verdict(((x + y).cpu() == 2).all())
