"""One optimizer step on a batch of groups."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from afresh.core.config import LearnerConfig, ModelConfig
from afresh.core.cpu import use_faster_products
from afresh.core.footprint import checkpointing_pays
from afresh.core.models import add_adapter, compute_dtype, load_model
from afresh.core.records import Group, Update, floats, ints
from afresh.learner import loss
from afresh.learner.advantages import anchored
from afresh.learner.packing import Row, share_of
from afresh.learner.policy import Policy, choose_layout
from afresh.learner.sharding import Ranks, whole

_SUMS = ("loss", "entropy", "clip_share", "ratio", "kl", "disagreement", "current_tokens")


@dataclass(frozen=True)
class Sampled:
    """What the learner must know of how its rows were sampled."""

    temperature: float
    context: int


class Trainer:
    def __init__(
        self,
        model: ModelConfig,
        config: LearnerConfig,
        sampled: Sampled,
        device: torch.device,
        seed: int = 0,
        ranks: Ranks = Ranks(),  # noqa: B008
    ) -> None:
        self.config, self.ranks, self._device = config, ranks, device
        self.dtype = compute_dtype(model, device)
        network = load_model(model, self.dtype if model.lora_rank else torch.float32, device)
        self._adapter = add_adapter(network, model, seed) if model.lora_rank else None
        use_faster_products(network)
        self.policy = Policy(network, sampled.temperature, self.dtype)
        choose_layout(self.policy, sampled.context)
        if self._wants_checkpointing(max(config.micro_batch_tokens, sampled.context)):
            _checkpoint_layers(network)
        ranks.shard(self.policy, device)
        self._start: Policy | None = None
        if config.kl and not self._adapter:
            self._start = Policy(load_model(model, self.dtype, device), sampled.temperature, self.dtype)
            self._start.requires_grad_(False).set_packed(self.policy.packed)
        self.parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        self.optimizer = _adamw(list(self.parameters.values()), config)

    def step(
        self, groups: Sequence[Group], version: int, learning_rate: float, progressed: Callable[[], None] = lambda: None
    ) -> Update:
        """Every rank is given all the groups."""
        advantages = [self._advantages(group) for group in groups]
        rows = [row for pair in zip(groups, advantages, strict=True) for row in rows_of(*pair, version)]
        metrics = self.backward(rows, progressed)
        norm = whole(torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.max_gradient_norm))
        if applied := bool(norm.isfinite()):
            for settings in self.optimizer.param_groups:
                settings["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return Update(applied, advantages, {**metrics, "gradient_norm": float(norm), "learning_rate": learning_rate})

    def backward(self, rows: Sequence[Row], progressed: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Accumulates the gradient of the mean loss over the loss tokens of all `rows`, on all ranks."""
        tokens = sum(len(row.sampled_logprobs) for row in rows)
        shares = [share_of(rows, rank, self.ranks.size) for rank in range(self.ranks.size)]
        plans = [list(self.policy.micro_batches(share, self.config.micro_batch_tokens)) for share in shares]
        sums = torch.zeros(len(_SUMS), device=self._device)
        for batch in plans[self.ranks.rank]:
            losses, figures = self._losses(batch)
            (losses.sum() / tokens).backward()
            sums += figures
            progressed()
        # Sharded ranks must make the same number of passes.
        for _ in range(max(map(len, plans)) - len(plans[self.ranks.rank])):
            filler = Row(rows[0].ids[:2], np.zeros(1, np.float32), 0.0)
            (self._losses([filler])[0].sum() * 0).backward()
            progressed()
        return _means(dict(zip(_SUMS, self.ranks.total(sums).tolist(), strict=True)), tokens)

    def _advantages(self, group: Group) -> list[float]:
        scores, rewards = zip(*((each.score, each.reward) for each in group.completions), strict=True)
        return anchored(scores, rewards, group.chain_reward_sum / group.chain_samples)

    def _losses(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        def per_token(values: Sequence[Any]) -> Tensor:
            spread = [
                np.broadcast_to(value, len(row.sampled_logprobs)) for value, row in zip(values, rows, strict=True)
            ]
            return torch.from_numpy(np.concatenate(spread, dtype=np.float32)).to(self._device)

        start = self._start_logprobs(rows) if self.config.kl else None
        logprobs, entropy = self.policy(rows)
        sampled, current = per_token([row.sampled_logprobs for row in rows]), per_token([row.current for row in rows])
        losses, clipped = loss.policy_loss(logprobs, sampled, per_token([row.advantage for row in rows]), self.config)
        kl = torch.zeros_like(losses) if start is None else loss.kl_to_start(logprobs, start)
        losses = losses + self.config.kl * kl
        with torch.no_grad():
            disagreement = (logprobs - sampled).abs().clamp(max=20).exp() * current
            figures = (losses, entropy, clipped.float(), loss.ratio(logprobs, sampled), kl, disagreement, current)
            return losses, torch.stack(figures).sum(1)

    @torch.no_grad()
    def _start_logprobs(self, rows: Sequence[Row]) -> Tensor:
        with self._adapter.disable_adapter() if self._adapter else contextlib.nullcontext():
            logprobs: Tensor = (self._start or self.policy)(rows)[0]
        return logprobs

    def _wants_checkpointing(self, tokens: int) -> bool:
        if self.config.gradient_checkpointing is not None:
            return self.config.gradient_checkpointing
        cuda = self._device.type == "cuda"
        memory = torch.cuda.get_device_properties(self._device).total_memory if cuda else psutil.virtual_memory().total
        return checkpointing_pays(self.policy.model.config, tokens, self.dtype.itemsize, memory)


def rows_of(group: Group, advantages: Sequence[float], version: int) -> list[Row]:
    prompt = ints(group.prompt.ids)
    return [
        Row(np.concatenate([prompt, ints(each.ids)]), floats(each.logprobs), advantage, ints(each.versions) == version)
        for each, advantage in zip(group.completions, advantages, strict=True)
    ]


def _means(sums: dict[str, float], tokens: int) -> dict[str, float]:
    current, disagreement = sums.pop("current_tokens"), sums.pop("disagreement")
    means = {name: total / tokens for name, total in sums.items()} | {"loss_tokens": tokens}
    return means | ({"disagreement": disagreement / current} if current else {})


def _adamw(parameters: Sequence[Tensor], config: LearnerConfig) -> torch.optim.AdamW:
    matrices = {"params": [each for each in parameters if each.ndim > 1], "weight_decay": config.weight_decay}
    rest = {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0}
    return torch.optim.AdamW([matrices, rest], lr=config.learning_rate, betas=config.betas, fused=True)


def _checkpoint_layers(network: Any) -> None:
    network.activation_checkpointing_enable()
    # transformers checkpoints only layers in training mode. Their children stay in eval mode, with no dropout.
    for module in network.modules():
        if type(module).__name__ in network._no_split_modules:
            module.training = True
