"""Real models whose steps wait for the host, and have deep Python stacks. Needs PyTorch and transformers."""

from collections.abc import Callable


def llama_step(device: str = "cuda") -> Callable[[], None]:
    """Trains 8 layers, 512 wide, on 2 rows of 256 tokens, with AdamW and autocast."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, **sizes)).to(device)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(8192, (2, 256), device=device)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def gpt2_generation(device: str = "cuda") -> Callable[[], object]:
    """Generates 8 tokens after 16. The weights are random, and no token ends the text early."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(eos_token_id=None)).to(device).eval()
    prompt = torch.randint(1, model.config.vocab_size, (1, 16), device=device)
    return lambda: model.generate(prompt, max_new_tokens=8, do_sample=False, pad_token_id=0)
