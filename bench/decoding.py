"""Steps of decoding at several sizes, and `generate` of a `transformers` model."""

import copy
import functools
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import fusewright
import suite
from common import CPU, GPU, checked, row
from fusewright.core.tables import duration
from suite_cases import BF16, Case, plain


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        scales = linear.weight.detach().abs().amax(1) / 127
        self.register_buffer("weight", (linear.weight / scales[:, None]).round().to(torch.int8))
        self.register_buffer("scales", scales)

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scales


def in_int8(batch):
    model, inputs = plain("decoder")(batch)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child))
    return model, inputs


def shaped(vocabulary, width, hidden, heads, kv_heads, depth):
    return plain("decoder", **locals())


# Each with its batch size.
STEPS = {
    "Llama-3.2-1B": (plain("decoder"), 1),
    "batch 8": (plain("decoder"), 8),
    "batch 32": (plain("decoder"), 32),
    "8,000 of 8,192 places": (plain("decoder", capacity=8192, position=8000), 1),
    "500 of 32,768 places": (plain("decoder", capacity=32768), 1),
    "int8 weights": (in_int8, 1),
    "GPT-2's sizes": (shaped(50257, 768, 3072, 12, 12, 12), 1),
    "SmolLM2-135M's sizes": (shaped(49152, 576, 1536, 9, 3, 30), 1),
    "Llama-3.1-8B's sizes": (shaped(128256, 4096, 14336, 32, 8, 32), 1),
}
WITH_PEER = list(STEPS)[-3:]
# More, with their float64 twins, would not fit in 80 GB.
AT_ONCE = 3
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
SMOLLM = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}


def _prepare(name):
    torch.set_grad_enabled(False)
    model, inputs = Case(*STEPS[name], BF16, 1).load(GPU)
    # The float64 twin of the largest would not fit.
    is_large = sum(each.numel() for each in model.parameters()) > 2e9
    calls = {"fused": fusewright.fuse(model, strict=True) if is_large else checked(model, inputs)}
    if name in WITH_PEER:
        calls["compile"] = torch.compile(model)
    suite.keep_for_timing(calls, inputs)


def decoding():
    rows = [["a step of decoding", "fused", "compile graph", "vs compile"]]
    names = list(STEPS)
    for first in range(0, len(names), AT_ONCE):
        for name, times in suite.measure_together(names[first : first + AT_ONCE], _prepare):
            if isinstance(times, BaseException):
                raise times
            peer = times.get("compile graph")
            verdict = [duration(peer), f"{peer / times['fused']:.2f}x"] if peer else ["", ""]
            rows.append([*row(name, times, "fused"), *verdict])
    return rows


def _seconds(call):
    start = time.perf_counter()
    call().tolist()
    return time.perf_counter() - start


def _replies(sizes, device, dtype, tokens, ways):
    """`ways` has a wrapper of the model, and options of `generate`, for each row."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with device:
        model = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True)).to(dtype).eval()
        prompt = torch.randint(3, sizes["vocab_size"], (1, tokens))
    rows = [[f"generate, {tokens} tokens after {tokens}", "first call", "a token"]]
    for name, (wrap, options) in ways.items():
        generate = wrap(copy.deepcopy(model)).generate
        call = functools.partial(
            generate,
            prompt,
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            pad_token_id=0,
            **options,
        )
        first, *later = (_seconds(call) for _ in range(4))
        rows.append([name, duration(first), duration(statistics.median(later) / tokens)])
    return rows


def _as_it_is(model):
    return model


def generate():
    """With a static cache, `transformers` compiles the model itself."""
    static = {"cache_implementation": "static"}
    ways = {"fused": (fusewright.fuse, {}), "fused, static cache": (fusewright.fuse, static)}
    ways |= {"compile, static cache": (_as_it_is, static), "eager": (_as_it_is, {})}
    return _replies(LLAMA_1B, GPU, BF16, 128, ways)


def cpu_generate():
    ways = {"fused": (fusewright.fuse, {}), "eager": (_as_it_is, {})}
    return _replies(SMOLLM, CPU, torch.float32, 32, ways)


GPU_SECTIONS = {"decoding": decoding, "generate": generate}
CPU_SECTIONS = {"cpu-generate": cpu_generate}
