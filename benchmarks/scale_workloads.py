"""Three training steps of a model at one size: `scale_workloads.py NAME SIZE [LIMIT_MIB]`. Needs a GPU.

Prints PyTorch's peaks of requested and reserved bytes, or exits with 3 if it runs out of memory.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

Workload = tuple[Any, Callable[[], Any]]
"""An optimizer, and a function that makes a batch and returns its loss."""


def language_model(batch: int, length: int, attention: str) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8192, n_layer=4, n_embd=512, n_head=8, n_positions=4096)
    config._attn_implementation = attention
    model = GPT2LMHeadModel(config).cuda()

    def loss() -> Any:
        tokens = torch.randint(8192, (batch, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    return torch.optim.AdamW(model.parameters()), loss


def image_model(batch: int, name: str, is_mixed: bool) -> Workload:
    import torchvision

    model = torchvision.models.get_model(name).cuda()

    def loss() -> Any:
        images, labels = torch.randn(batch, 3, 224, 224, device="cuda"), torch.randint(1000, (batch,), device="cuda")
        with torch.autocast("cuda", torch.float16, enabled=is_mixed):
            return torch.nn.functional.cross_entropy(model(images), labels)

    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), loss


WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "gpt2": lambda size: language_model(size, 256, "sdpa"),
    "gpt2-length": lambda size: language_model(4, size, "eager"),
    "resnet50": lambda size: image_model(size, "resnet50", False),
    "resnet18-mixed": lambda size: image_model(size, "resnet18", True),
}


def train(name: str, size: int, limit_mib: int = 0) -> tuple[int, int] | None:
    if limit_mib:
        torch.cuda.set_per_process_memory_fraction((limit_mib << 20) / torch.cuda.mem_get_info()[1])
    optimizer, loss = WORKLOADS[name](size)
    try:
        for _ in range(3):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
    except torch.OutOfMemoryError:
        return None
    torch.cuda.synchronize()
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]


if __name__ == "__main__":
    peaks = train(sys.argv[1], *map(int, sys.argv[2:]))
    print(*peaks or ["out of memory"])
    sys.exit(0 if peaks else 3)
