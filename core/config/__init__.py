"""The typed config: one section for each part, from TOML and command-line overrides."""

from afresh.core.config.data import DataConfig
from afresh.core.config.evaluation import EvalConfig
from afresh.core.config.fates import FatesConfig
from afresh.core.config.monitor import MonitorConfig
from afresh.core.config.root import Config, dump_config, load_config
from afresh.core.config.running import ClusterConfig, RunConfig
from afresh.core.config.training import BufferConfig, LearnerConfig, ModelConfig, RolloutConfig
from afresh.core.config.verifier import VerifierConfig

__all__ = [
    "BufferConfig",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "FatesConfig",
    "LearnerConfig",
    "ModelConfig",
    "MonitorConfig",
    "RolloutConfig",
    "RunConfig",
    "VerifierConfig",
    "dump_config",
    "load_config",
]
