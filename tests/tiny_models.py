"""Seeded, tiny random models that load like real ones, created without network access."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN_SIZE = 64
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
FAMILIES = {"llama": {}, "qwen2": {}, "qwen3": {"head_dim": 32}}


def make_tiny_tokenizer(token_count=0):
    """One token per byte. As in Qwen, <think> and </think> are added tokens but not special ones.

    Tokens that no text produces pad it to `token_count`.
    """
    vocabulary = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary += [f"pad{index}" for index in range(token_count - len(vocabulary) - 2)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHATML
    )


def save_tiny_model(output_directory, family="llama", **overrides):
    """Writes a two-layer chat model into `output_directory` and returns its name. `overrides` go to its config."""
    tokenizer = make_tiny_tokenizer()
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,
        "tie_word_embeddings": family == "llama",
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = transformers.AutoConfig.for_model(family, **shape | FAMILIES.get(family, {}) | overrides)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms of 1 and biases of 0 would mask code that omits them.
                parameter += 0.1 * torch.randn_like(parameter)
    return _save_model(output_directory, model, tokenizer)


def save_tiny_embedder(output_directory):
    """Writes a sentence-transformers model and returns its name. Texts that share bytes have similar embeddings."""
    tokenizer = make_tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.model_max_length = 256
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=256,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.BertModel(config)
        model.embeddings.word_embeddings.weight *= 10
    name = _save_model(output_directory, model, tokenizer)
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    Path(name, "modules.json").write_text(json.dumps(modules))
    Path(name, "1_Pooling").mkdir(exist_ok=True)
    pooling = {"word_embedding_dimension": config.hidden_size, "pooling_mode_mean_tokens": True}
    Path(name, "1_Pooling", "config.json").write_text(json.dumps(pooling))
    return name


def _save_model(output_directory, model, tokenizer):
    transformers.logging.disable_progress_bar()
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return str(output_directory)
