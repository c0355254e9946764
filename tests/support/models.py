"""Tiny random models, with a tokenizer of one letter a token and a few words."""

import string

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "a:{% if enable_thinking %}<think>\n{% endif %}"
)
BOS, EOS, PAD = 0, 1, 2  # the pad token ends a completion too
VOCABULARY = 128  # past the tokenizer's, as in many real models


def make_tokenizer():
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "</s>", "<pad>", "<unk>", *string.printable[:97], "ca", "cat"]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, [("c", "a"), ("ca", "t")], unk_token="<unk>"))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


def make_model(kind="llama", seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 1024}
    if kind != "gpt2":
        shape |= {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **{"initializer_range": 0.1, **shape, **tokens, **settings})
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def save_model(folder, kind="llama", dtype=None, **settings):
    """Its generation config holds sampling defaults that must never apply."""
    from transformers import GenerationConfig

    model = make_model(kind, **settings)
    model.generation_config = GenerationConfig(
        eos_token_id=[EOS, PAD], do_sample=True, top_k=3, top_p=0.5, temperature=0.3, repetition_penalty=1.5
    )
    (model.to(dtype) if dtype else model).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
