"""The loss of each token. The caller sums these and divides by the loss tokens of the whole step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from afresh.core.config import LearnerConfig

WEIGHT_CAP = 2.0
_MAX_LOG_RATIO = 20.0  # far outside every clip, and its exponential is finite


def ratio(logprobs: Tensor, sampled: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
    """π / μ of each token. Given the completions' `lengths`, each token has its completion's geometric mean."""
    log_ratios = logprobs - sampled
    if lengths:
        log_ratios = torch.cat([each.mean().expand(len(each)) for each in log_ratios.split(list(lengths))])
    return log_ratios.clamp(max=_MAX_LOG_RATIO).exp()


def policy_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, config: LearnerConfig) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether a clip or cap took hold of it."""
    if config.loss == "weighted":
        return -ratios.detach().clamp(max=WEIGHT_CAP) * advantages * logprobs, ratios > WEIGHT_CAP
    # The pessimistic min(r A, clip(r) A), written by the sign of A, with the cap under negative A.
    bounded = torch.where(
        advantages >= 0, ratios.clamp(max=1 + config.clip_high), ratios.clamp(1 - config.clip_low, config.ratio_cap)
    )
    return -bounded * advantages, bounded != ratios


def kl_to_start(logprobs: Tensor, start_logprobs: Tensor) -> Tensor:
    """An estimate of KL(π ‖ start) that is never negative."""
    log_ratio = (start_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
