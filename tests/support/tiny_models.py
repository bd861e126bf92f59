"""Small random models from transformers, each loaded in one process and over the workers."""

import torch
import transformers as hf

import mpirpc
import mpirpc.huggingface

_DECODER = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.5,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": 50}
MODELS = {
    "llama": (hf.AutoModelForCausalLM, lambda: hf.LlamaConfig(**_DECODER)),
    "gpt2": (
        hf.AutoModelForCausalLM,
        lambda: hf.GPT2Config(n_embd=16, n_layer=4, n_head=2, initializer_range=0.5, **_SPECIAL),
    ),
    "qwen3_moe": (hf.AutoModelForCausalLM, lambda: hf.Qwen3MoeConfig(**_DECODER, **_EXPERTS)),
    "mistral": (hf.AutoModelForCausalLM, lambda: hf.MistralConfig(**_DECODER, sliding_window=4)),
    "bert": (hf.AutoModelForMaskedLM, lambda: hf.BertConfig(**_DECODER)),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        lambda: hf.T5Config(
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            decoder_start_token_id=0,
            **_SPECIAL,
        ),
    ),
}
TOKENS = torch.tensor([[0, 0, 5, 6, 7], [3, 9, 4, 8, 11]])
BATCH = {"input_ids": TOKENS, "attention_mask": (TOKENS != 0).long()}


def places():
    """Two places on two ranks, and three on more."""
    last = len(mpirpc.workers()) - 1
    return ["rank:1/cpu", *(["rank:2"] if last > 2 else []), f"rank:{last if last > 1 else 0}/cpu"]


def saved(name, folder):
    model_class, config = MODELS[name]
    torch.manual_seed(0)
    model_class.from_config(config()).save_pretrained(folder / name)
    return folder / name


def both(name, folder, model_class=None, devices=None, **options):
    """The model in one process, and the same with its blocks on workers."""
    path, model_class = saved(name, folder), model_class or MODELS[name][0]
    torch.manual_seed(1)
    local = model_class.from_pretrained(path, **options)
    torch.manual_seed(1)
    return local, mpirpc.huggingface.from_pretrained(
        model_class, path, devices or places(), **options
    )


def assert_same_results(models, function):
    results = []
    for model in models:
        torch.manual_seed(2)
        results.append(function(model))
    torch.testing.assert_close(results[1], results[0])
    return results[0]
