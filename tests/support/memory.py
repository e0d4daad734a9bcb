"""Small language models with memory, whose gates are open."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from litloom.lit_models import MemoryLM, MemoryTransformer, PretrainedWithMemory

SIZES = {"short_term_memory_size": 12, "long_term_memory_slots": 64, "window": 16}


def save_backbone(folder, kind="gpt2"):
    """A Hugging Face model with random weights and a tokenizer of bytes, as `save_pretrained` writes them."""
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **{"intermediate_size": 32} if kind == "llama" else {})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def small_model(kind="scratch", gates=0.3, sizes=None, **settings):
    sizes = SIZES | (sizes or {})
    if kind == "scratch":
        network = MemoryTransformer(hidden_size=16, num_heads=2, **sizes)
    else:
        network = PretrainedWithMemory(save_backbone(f"./{kind}", kind), memory_layers=[1, 2], **sizes)
    for parameter in network.memory_parameters():
        parameter.data.add_(gates * torch.randn_like(parameter))
    return MemoryLM(network, **{"top_k": 5} | settings).eval()


def fill(model, rows=2, **place):
    """Store random windows, and return them."""
    ids = torch.randint(8, (rows, 16))
    with torch.no_grad():
        model(ids, store_long_term=True, **place)
    for bank in model.network.banks:
        bank.commit()
    return ids


def at(documents, starts):
    return {"document": torch.tensor(documents), "start": torch.tensor(starts)}
