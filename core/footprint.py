"""Estimates of memory, from a model's config alone."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    query_width: int
    key_width: int
    vocabulary: int
    experts: int
    tied: bool

    @classmethod
    def of(cls, config: Any) -> "Shape":
        config = config.get_text_config()
        hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        head = getattr(config, "head_dim", None) or hidden // heads
        experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None) or 1
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        return cls(
            layers=config.num_hidden_layers,
            hidden=hidden,
            inner=inner or hidden * 8 // 3,  # GPT-2's two matrices of 4 × hidden, counted as three
            query_width=heads * head,
            key_width=(getattr(config, "num_key_value_heads", None) or heads) * head,
            vocabulary=config.vocab_size,
            experts=experts,
            tied=bool(getattr(config, "tie_word_embeddings", False)),
        )

    @property
    def parameters(self) -> int:
        layer = self.hidden * (2 * self.query_width + 2 * self.key_width + 3 * self.inner * self.experts)
        return self.layers * layer + self.vocabulary * self.hidden * (1 if self.tied else 2)

    def adapter_parameters(self, rank: int) -> int:
        return rank * self.layers * (7 * self.hidden + 2 * self.query_width + 2 * self.key_width + 3 * self.inner)

    def cache_bytes(self, tokens: int, itemsize: int) -> int:
        return 2 * self.layers * self.key_width * tokens * itemsize


def activation_bytes(config: Any, tokens: int, itemsize: int, checkpointing: bool = False) -> int:
    """What a forward pass over `tokens` keeps for the backward pass."""
    shape = Shape.of(config)
    norms = 4 * shape.hidden * 4  # always float32
    layer = norms + itemsize * (2 * shape.hidden + 4 * shape.query_width + 2 * shape.key_width + 4 * shape.inner)
    return tokens * (layer + shape.layers * shape.hidden * 4 if checkpointing else shape.layers * layer)
