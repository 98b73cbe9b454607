"""Correct: flash, efficient and cuDNN attention, and convolutions, forward and backward at awkward sizes."""
# expect: nothing
# mode: kernels
import torch
from kit import verdict
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

right = True
for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
    for queries, keys in ((77, 77), (1, 1500), (256, 256)):
        q, k, v = (torch.randn(2, 4, n, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (queries, keys, keys))
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=queries == keys)
        out.float().square().sum().backward()
        expected = scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=queries == keys)
        right &= torch.allclose(out.float(), expected, atol=0.05) and bool(k.grad.isfinite().all())
net = torch.nn.Sequential(torch.nn.Conv2d(3, 17, 3), torch.nn.BatchNorm2d(17), torch.nn.MaxPool2d(2), torch.nn.Conv2d(17, 32, 3)).cuda()
for enabled in (False, True):
    with torch.autocast("cuda", torch.bfloat16, enabled):
        net(torch.randn(5, 3, 37, 41, device="cuda")).float().mean().backward()
verdict(right)
