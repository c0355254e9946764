"""Estimates of memory, from a model's config alone."""

from dataclasses import dataclass
from typing import Any

from afresh.core.config import Config
from afresh.core.errors import ConfigError

GB = 1 << 30
_OVERHEAD = 3 * GB // 2  # of a process on a GPU: its context, workspaces, a chunk of logits or CUDA graphs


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


@dataclass(frozen=True)
class LearnerBytes:
    """On one worker's GPU."""

    weights: int
    optimizer: int  # with the gradients
    activations: int
    loading: int  # the whole model, before it is sharded

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.activations + _OVERHEAD


def learner_bytes(config: Config, model_config: Any, context: int, memory: int) -> LearnerBytes:
    shape, rank, learner, itemsize = Shape.of(model_config), config.model.lora_rank, config.learner, _itemsize(config)
    trained = shape.adapter_parameters(rank) if rank else shape.parameters
    frozen = shape.parameters * itemsize if rank else 0
    start = shape.parameters * itemsize if (learner.kl or config.mesh.prefixes) and not rank else 0
    tokens = max(learner.micro_batch_tokens, context)
    checkpointing = learner.gradient_checkpointing
    if checkpointing is None:
        checkpointing = checkpointing_pays(model_config, tokens, itemsize, memory)
    casts = 0 if checkpointing or itemsize == 4 else trained * itemsize  # autocast's copies of the weights
    return LearnerBytes(
        weights=(4 * trained + frozen) // learner.workers + start,
        optimizer=12 * trained // learner.workers,
        activations=activation_bytes(model_config, tokens, itemsize, checkpointing) + casts,
        loading=4 * trained + frozen + _OVERHEAD,
    )


def checkpointing_pays(model_config: Any, tokens: int, itemsize: int, memory: int) -> bool:
    return activation_bytes(model_config, tokens, itemsize) > memory / 4


def engine_bytes(config: Config, model_config: Any, cached_tokens: int) -> int:
    shape, itemsize = Shape.of(model_config), _itemsize(config)
    return shape.parameters * itemsize + shape.cache_bytes(cached_tokens, itemsize) + _OVERHEAD


@dataclass(frozen=True)
class Split:
    engine: int  # of each actor, its cache included
    cache: int


def split_gpu(config: Config, model_config: Any, context: int, memory: int) -> Split:
    """What is left for each actor on the learner's GPU, with a fifth more for the learner than its estimate."""
    learner = learner_bytes(config, model_config, context, memory)
    engine = int(0.95 * memory - 1.2 * learner.total) // most_actors(config)
    if engine < (least := engine_bytes(config, model_config, context)):
        raise ConfigError(
            f"A GPU of {memory / GB:.0f} GB cannot hold the learner (about {learner.total / GB:.1f} GB) and "
            f"{most_actors(config)} × an engine (at least {least / GB:.1f} GB). {advice(config, learner)}"
        )
    return Split(engine, engine - engine_bytes(config, model_config, 0))


def advice(config: Config, learner: LearnerBytes) -> str:
    """Names the setting that would free the most."""
    if learner.activations > max(learner.optimizer, learner.weights):
        return "Set learner.gradient_checkpointing = true, or lower learner.micro_batch_tokens and rollout.max_tokens."
    if not config.model.lora_rank:
        return f"Set model.lora_rank = 16 to save about {learner.optimizer / GB:.1f} GB, or raise learner.workers."
    return "Use a smaller model, or raise learner.workers."


def most_actors(config: Config) -> int:
    return max(1, config.rollout.max_actors or config.rollout.actors)


def _itemsize(config: Config) -> int:
    """With no GPU at hand, for one that has bfloat16."""
    import torch

    from afresh.core.models import compute_dtype

    if torch.cuda.is_available():
        return compute_dtype(config.model, torch.device("cuda")).itemsize
    return 4 if config.model.dtype == "float32" else 2
