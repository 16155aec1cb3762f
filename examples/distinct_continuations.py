"""Eight distinct continuations from distilgpt2, which is downloaded from huggingface.co."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_compat as tc

NAME, PROMPT, K = "distilbert/distilgpt2", "The best thing about winter is", 8
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)
prompt = tokenizer(PROMPT, return_tensors="pt").input_ids


def step(cache, tokens, index):
    inputs = prompt.expand(K, -1) if index == 0 else tokens[:, None]
    output = model(inputs, cache=cache)
    return output.logits[:, -1] / 0.5, output.cache  # at a temperature of 0.5


def reorder(cache, parents):
    cache.reorder_cache(parents)
    return cache


torch.manual_seed(0)
with torch.no_grad():
    subset = tc.stochastic_beam_search(
        K, step, None, 10, end_token=tokenizer.eos_token_id, reorder=reorder
    )
for tokens, log_prob in zip(subset.values, subset.log_probs, strict=True):
    print(f"{log_prob:6.1f}  {PROMPT + tokenizer.decode(tokens, skip_special_tokens=True)!r}")
