"""Streams a pretrained language model's reply, and prints tokens a second, in eager and fused.

Needs transformers, which downloads the model on the first run.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fusewright


def timed_reply(model, prompt, tokens, streamer=None):
    """The greedy reply's tokens, and the seconds that they took."""
    start = time.perf_counter()
    text = model.generate(**prompt, max_new_tokens=tokens, do_sample=False, streamer=streamer)
    reply = text[0, prompt["input_ids"].shape[1] :].tolist()
    return reply, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="the most in the reply")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("give a prompt, and 1 token or more")
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    except OSError as error:
        sys.exit(f"cannot load {options.model}: {error}")
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer(text, return_tensors="pt").to(device)

    fused = fusewright.fuse(model)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    _, first_seconds = timed_reply(fused, prompt, options.tokens, streamer)
    timed_reply(model, prompt, 1)
    (theirs, eager), (ours, seconds) = (
        timed_reply(m, prompt, options.tokens) for m in (model, fused)
    )
    print(f"\nEager's tokens are {'the same' if ours == theirs else 'not all the same'}")
    print(f"On {device}: eager {len(theirs) / eager:.1f} tokens a second, ", end="")
    print(f"fused {len(ours) / seconds:.1f}, after a first reply of {first_seconds:.1f} s")


if __name__ == "__main__":
    main()
