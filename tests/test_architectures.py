"""Unmodified models of `transformers` and timm: small ones with random weights, and pretrained."""

import copy
import gc
import re
import weakref

import pytest
import torch

from fusewright import explain, fuse, stats
from fusewright.checking.promise import check
from support import gradients_agree

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 99, "intermediate_size": 48, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
IMAGES = SMALL | {"image_size": 32, "patch_size": 8, "intermediate_size": 48}
BOTH = {"d_model": 32, "vocab_size": 99, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}


def text(batch, length=7):
    lengths = length - torch.arange(batch)[:, None] % 3
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(3, 99, (batch, length)) * mask, "attention_mask": mask}


def translation(batch):
    return text(batch) | {"decoder_input_ids": torch.randint(3, 99, (batch, 4))}


def images(batch, size=32):
    return {"pixel_values": torch.randn(batch, 3, size, size)}


def speech(batch, frames=20):
    features = torch.randn(batch, 80, frames)
    return {"input_features": features, "decoder_input_ids": torch.randint(3, 99, (batch, 3))}


TRANSFORMERS = {
    "bert": (TEXT, text),
    "roberta": (TEXT, text),
    "distilbert": (TEXT | {"hidden_dim": 48}, text),
    "deberta-v2": (TEXT, text),
    "modernbert": (DECODER | {"cls_token_id": 1, "sep_token_id": 2}, text),
    "gpt2": (TEXT, text),
    "gpt_neox": (TEXT, text),
    "opt": (TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}, text),
    "llama": (DECODER, text),
    "mistral": (DECODER | {"sliding_window": 4}, text),
    "qwen3": (DECODER, text),
    "gemma2": (DECODER, text),
    "t5": ({"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}, translation),
    "bart": (BOTH, translation),
    "whisper": (BOTH | {"max_source_positions": 10, "bos_token_id": 1, "eos_token_id": 2}, speech),
    "vit": (IMAGES, images),
    "dinov2": (IMAGES | {"image_size": 48}, images),
    "clip_vision_model": (IMAGES, images),
}
TIMM = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_vit": {"img_size": 32, "depth": 2},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "window_size": 4,
        "embed_dim": 16,
        "depths": (2, 1),
        "num_heads": (2, 2),
    },
}


def build(name, kind="AutoModel", **changes):
    settings = TRANSFORMERS[name][0] | changes
    config = transformers.AutoConfig.for_model(name, **settings)
    return getattr(transformers, kind).from_config(config).eval()


class Tensors(torch.nn.Module):
    """For `check`, which passes arguments by position and compares trees of tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        outputs = self.model(**inputs)
        if torch.is_tensor(outputs):
            return outputs
        cache = next((x for x in outputs.values() if isinstance(x, transformers.Cache)), None)
        layers = getattr(cache, "self_attention_cache", cache).layers if cache else []
        tensors = {name: x for name, x in outputs.items() if x is not cache}
        return type(outputs).__name__, tensors, [(layer.keys, layer.values) for layer in layers]


def keeps_the_promise(model, *batches):
    fused, like = fuse(model), next(model.parameters())
    for batch in batches:
        placed = {k: x.to(like if x.is_floating_point() else like.device) for k, x in batch.items()}
        assert check(Tensors(model), Tensors(fused), [placed]).problem is None
    assert stats(fused).compiled
    return fused


def dtypes_on(device):
    return (torch.float32, torch.bfloat16) if device.type == "cuda" else (torch.float32,)


@pytest.mark.parametrize(
    "name",
    [
        x if x in ("bert", "llama") else pytest.param(x, marks=pytest.mark.slow)
        for x in TRANSFORMERS
    ],
)
def test_transformers(name, device):
    inputs = TRANSFORMERS[name][1]
    for dtype in dtypes_on(device):
        keeps_the_promise(build(name).to(device, dtype), inputs(3), inputs(4))


@pytest.mark.parametrize("name", TIMM)
@pytest.mark.slow
def test_timm(name, device):
    for dtype in dtypes_on(device):
        model = timm.create_model(name, **TIMM[name]).eval().to(device, dtype)
        keeps_the_promise(model, {"x": torch.randn(2, 3, 32, 32)})


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.slow
def test_training_a_language_model(checkpoints, device):
    model = build("llama", "AutoModelForCausalLM", use_cache=False).to(device).train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    twin, ids = copy.deepcopy(model), torch.randint(3, 99, (2, 7), device=device)
    if checkpoints:
        model.disable_input_require_grads(), twin.disable_input_require_grads()
    with torch.enable_grad():
        for each in (fuse(model), twin):
            each(input_ids=ids, labels=ids).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.slow
def test_hidden_states_and_their_gradients():
    class Hidden(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids):
            return self.model(ids, output_hidden_states=True).hidden_states

    gradients_agree(Hidden(build("bert")), text(2)["input_ids"], strict=False)


def test_a_batch_encoding_is_an_argument():
    model = build("bert")
    fused = fuse(lambda batch: model(**batch).pooler_output + batch.input_ids[:, :1])
    for size in (2, 3):
        batch = transformers.BatchEncoding(text(size))
        expected = model(**batch).pooler_output + batch.input_ids[:, :1]
        torch.testing.assert_close(fused(batch), expected)
    assert stats(fused).captures == 1


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.slow
def test_caches(is_static, device):
    model = build("llama", "AutoModelForCausalLM").to(device)
    fused, tokens = fuse(model), torch.randint(3, 99, (2, 7), device=device)

    def decode(each):
        sizes = {"max_cache_len": 8} if is_static else {}
        kind = transformers.StaticCache if is_static else transformers.DynamicCache
        cache = kind(config=model.config, **sizes)
        logits = []
        for ids in tokens.split([4, 1, 1, 1], 1):
            output = each(input_ids=ids.contiguous(), past_key_values=cache)
            assert output[1] is cache
            logits.append(output.logits)
        return logits, cache.layers[1].keys, weakref.ref(cache)

    counts = []
    for _ in range(2):
        *actual, cache = decode(fused)
        torch.testing.assert_close(actual, decode(model)[:2])
        gc.collect()
        assert cache() is None
        counts.append(stats(fused).captures)
    assert counts[0] == counts[1] <= (2 if is_static else 4)


@pytest.mark.slow
def test_generate_takes_a_growing_cache_in_three_captures():
    model = build("gpt2", "AutoModelForCausalLM")
    fused, options = fuse(model), text(1) | {"max_new_tokens": 20, "do_sample": False}
    assert torch.equal(fused.generate(**options), model.generate(**options))
    assert stats(fused).captures == 3


@pytest.mark.slow
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_gives_eagers_tokens_when_greedy_sampled_or_in_beams(cache, device):
    model = build("llama", "AutoModelForCausalLM").to(device)
    fused, ids = fuse(model, strict=True), torch.randint(3, 99, (2, 7), device=device)
    for way in ({}, {"do_sample": True}, {"num_beams": 2}):
        replies = []
        for each, own in ((fused, {}), (model, {"disable_compile": True})):
            torch.manual_seed(1)
            replies.append(
                each.generate(ids, max_new_tokens=6, cache_implementation=cache, **way, **own)
            )
        assert torch.equal(*replies)
    assert fused.get_compiled_call(None) is fused.__call__
    assert "_compiled_call" not in vars(model)


@pytest.mark.slow
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_with_a_sliding_window_counts_its_tokens_at_run_time(cache):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=16)
    model, ids = transformers.MistralForCausalLM(config).eval(), torch.randint(3, 99, (1, 7))
    options = {"min_new_tokens": 30, "max_new_tokens": 30, "cache_implementation": cache}
    fused = fuse(model)
    assert torch.equal(fused.generate(ids, **options), model.generate(ids, **options))
    assert not stats(fused).fallbacks
    assert stats(fused).captures <= 7


def test_a_position_past_the_end_of_a_cache_is_eagers_error():
    model, ids = build("llama", "AutoModelForCausalLM"), torch.randint(3, 99, (1, 1))
    for each in (model, fuse(model, strict=True)):
        cache = transformers.StaticCache(config=model.config, max_cache_len=3)
        for _ in range(3):
            each(input_ids=ids, past_key_values=cache)
        with pytest.raises(IndexError):
            each(input_ids=ids, past_key_values=cache)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [None, "static"])
def test_memory_stays_flat_over_many_replies(cache):
    fused = fuse(build("llama", "AutoModelForCausalLM").cuda().bfloat16(), strict=True)
    ids, held = torch.randint(3, 99, (1, 7), device="cuda"), []
    for _ in range(2):
        for _ in range(50):
            fused.generate(ids, max_new_tokens=5, min_new_tokens=5, cache_implementation=cache)
        gc.collect()
        held.append((torch.cuda.memory_allocated(), stats(fused).captures))
    assert held[1] <= held[0]


def test_a_report_groups_equal_layers():
    reports = [explain(build("llama", num_hidden_layers=n), **text(2)) for n in (3, 6)]
    assert len(reports[1].kernels) > len(reports[0].kernels)
    assert str(reports[1]).count("  kernel  ") == str(reports[0]).count("  kernel  ")
    assert "layers.*.self_attn" in str(reports[1])
    assert "[2, 7, 32]" in str(reports[1])


PRETRAINED = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", lambda: text(3, 12)),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", lambda: text(2)),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", lambda: text(2)),
    "facebook/dinov2-small": ("AutoModel", lambda: images(1, 224)),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", lambda: speech(1, 3000)),
    "timm/resnet18.a1_in1k": (None, lambda: {"x": torch.randn(2, 3, 224, 224)}),
}


@pytest.mark.large
@pytest.mark.pretrained
@pytest.mark.parametrize("name", PRETRAINED)
@pytest.mark.slow
def test_pretrained(name):
    kind, inputs = PRETRAINED[name]
    try:
        if kind:
            model = getattr(transformers, kind).from_pretrained(name)
        else:
            model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    keeps_the_promise(model, inputs())


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
SMOLLM = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
SMOLLM |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
DINO = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
# The pretrained models' architectures and sizes.
FULL_SIZE = {
    "bert": ("AutoModel", MINILM, lambda: text(32, 48)),
    "gpt2": ("AutoModelForCausalLM", {"n_layer": 6}, lambda: text(4, 128)),
    "llama": ("AutoModelForCausalLM", SMOLLM, lambda: text(4, 128)),
    "dinov2": ("AutoModel", DINO, lambda: images(4, 224)),
    "whisper": ("AutoModelForSpeechSeq2Seq", {}, lambda: speech(2, 3000)),
    "resnet18": (None, {}, lambda: {"x": torch.randn(8, 3, 224, 224)}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_sizes(name, dtype):
    kind, sizes, inputs = FULL_SIZE[name]
    with torch.device("cuda"):
        if kind:
            config = transformers.AutoConfig.for_model(name, **sizes)
            model = getattr(transformers, kind).from_config(config)
        else:
            model = timm.create_model(name)
    fused = keeps_the_promise(model.eval().to(dtype), inputs())
    left = {fallback.op for fallback in stats(fused).fallbacks}
    assert [op for op in left if not re.search("mm|convolution|attention|bicubic", op)] == []
