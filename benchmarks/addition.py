"""A task with six levels of difficulty, and a tiny model that has half learnt it."""

import json
import random

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

DIGITS = (1, 2, 3, 4, 5, 6)
TAUGHT = (16, 16, 8, 4, 2, 1)  # how often the supervised steps show each length
ANSWER_TOKENS = 7
VOCABULARY = {token: id for id, token in enumerate([*"0123456789+=", "<end>"])}


def problem(draw, digits):
    """Numbers are padded with zeros, and start with their last digit."""
    a, b = (draw.randrange(10**digits) for _ in range(2))
    return {"prompt": f"{b:06}+{a:06}"[::-1] + "=", "answer": f"{a + b:07}"[::-1], "digits": digits}


def tokenizer():
    core = Tokenizer(models.WordLevel(VOCABULARY, "<end>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def prepare(folder, seed):
    """Writes `model`, `train.jsonl` and `eval.jsonl`. They are drawn apart, but short sums are few, and recur."""
    draw = random.Random(seed)
    _teach(draw, seed).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    for name, each_length in (("train", 3000), ("eval", 100)):
        rows = [problem(draw, digits) for _ in range(each_length) for digits in DIGITS]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def _teach(draw, seed):
    """Supervised steps, until sums of three digits pass 60% of the time."""
    torch.manual_seed(seed)
    end, no_dropout = VOCABULARY["<end>"], dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    shape = {"vocab_size": len(VOCABULARY), "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = AutoModelForCausalLM.from_config(GPT2Config(bos_token_id=end, eos_token_id=end, **shape, **no_dropout))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    check = [problem(draw, 3) for _ in range(256)]
    while True:
        for _ in range(5):
            optimizer.zero_grad()
            (-_logprobs(model, [problem(draw, each) for each in draw.choices(DIGITS, TAUGHT, k=64)]).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        with torch.no_grad():
            if _logprobs(model, check).sum(1).exp().mean() >= 0.6:
                return model


def _logprobs(model, problems):
    ids = torch.tensor([[VOCABULARY[token] for token in each["prompt"] + each["answer"]] for each in problems])
    logits = model(ids[:, :-1], use_cache=False).logits[:, -ANSWER_TOKENS:]
    return logits.log_softmax(-1).gather(-1, ids[:, -ANSWER_TOKENS:, None])[..., 0]
