"""Runs inside vLLM's workers: loads published weights from safetensors files."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from afresh.actors.vllm_sampler import Samplers
from afresh.verifiers.shipping import Importer

BACKEND = "afresh"


@dataclass
class NoSetup(WeightTransferInitInfo):  # type: ignore[misc]
    pass


@dataclass
class Files(WeightTransferUpdateInfo):  # type: ignore[misc]
    paths: list[str] = field(default_factory=list)


class FileTransfer(WeightTransferEngine):  # type: ignore[misc]
    """Files need no group of fixed members, so an engine can join a run at any time."""

    init_info_cls, update_info_cls = NoSetup, Files

    def init_transfer_engine(self, init_info: NoSetup) -> None:
        """There is no connection to open."""

    def shutdown(self) -> None:
        """There is no connection to close."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, list[str]]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: Files) -> None:
        self.model.load_weights(_tensors(update_info.paths))

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)


def _tensors(paths: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for path in paths:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


class Extension:
    """Naming this as the worker extension also makes each worker import this module."""

    model_runner: Any

    def prepare_samplers(self, modules: dict[str, dict[str, Any]], on_cpu: bool) -> None:
        """`modules` are the source of the user's own method. The CPU runner takes no processors as an argument."""
        sys.meta_path.insert(0, Importer(modules))
        if on_cpu:
            from vllm.v1.worker.cpu.logits_processors import LogitsProcRequestState

            requests = LogitsProcRequestState.from_request_state(self.model_runner.req_states)
            self.model_runner.sampler.logits_processors.append(Samplers(None, requests))


WeightTransferEngineFactory.register_engine(BACKEND, FileTransfer)
