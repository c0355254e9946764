"""vLLM as an engine."""

import asyncio
import contextlib
import tempfile
from itertools import count
from pathlib import Path
from typing import Any, Self

from safetensors.torch import save_file

from afresh.actors import loops, vllm_settings
from afresh.actors.engine import Hardware, Request
from afresh.core.errors import AfreshError, ConfigError
from afresh.core.job import Job
from afresh.core.models import adapter_config, adapter_file_name
from afresh.core.records import Completion, Finish, pack_floats, pack_ints
from afresh.core.weights import Weights, from_chunks

_FINISHES: dict[str, Finish] = {"stop": "stop", "length": "length", "repetition": "length"}


class VllmEngine:
    def __init__(self, llm: Any, job: Job, hardware: Hardware) -> None:
        self._llm, self._model = llm, job.config.model
        self._keep_caches = job.config.rollout.keep_caches
        self._salt = "start"  # of the prefix cache, so that a kept one serves no request of later weights
        self._ids = count()
        self._adapter: Any = None
        self._serving = asyncio.Event()
        self._serving.set()
        self.tokens = 0
        self.description = f"vLLM, {'cuda' if hardware.gpus else 'cpu'}"
        self.concurrent_rounds = vllm_settings.concurrent_rounds(job, hardware)

    @classmethod
    async def start(cls, job: Job, hardware: Hardware) -> Self:
        vllm_settings.prepare_environment(hardware)
        try:
            from vllm import AsyncEngineArgs
            from vllm.v1.engine.async_llm import AsyncLLM
        except ModuleNotFoundError as error:
            raise ConfigError(f'rollout.engine = "vllm" needs afresh[vllm] on every rollout node: {error}.') from None
        arguments = AsyncEngineArgs(**vllm_settings.engine_settings(job, hardware, AsyncEngineArgs))
        try:
            llm = AsyncLLM.from_engine_args(arguments)
        except (RuntimeError, ValueError) as error:
            raise AfreshError(f"vLLM did not start: {_root_cause(error)}") from error
        if job.config.may_use_samplers:
            modules = job.config.method._shipped.get("modules", {})
            await llm.collective_rpc("prepare_samplers", args=(modules, not hardware.gpus))
        return cls(llm, job, hardware)

    async def sample(self, request: Request) -> list[Completion]:
        from vllm.inputs import tokens_input

        if request.sampling.sampler and request.sampling.temperature != 1:
            raise ConfigError(
                "vLLM cannot report the model's own log-probs under a sampler unless rollout.temperature = 1."
            )
        await self._serving.wait()
        prompt, name = tokens_input(request.prompt, cache_salt=self._salt), str(next(self._ids))
        outputs = self._llm.generate(prompt, _parameters(request), name, lora_request=self._adapter)
        ids: list[list[int]] = [[] for _ in range(request.count)]
        logprobs: list[list[float]] = [[] for _ in range(request.count)]
        finished = {}
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                for new in output.outputs:
                    self.tokens += len(new.token_ids)
                    ids[new.index] += new.token_ids
                    logprobs[new.index] += new.logprobs.logprobs if new.token_ids else ()
                    if new.finish_reason:
                        finished[new.index] = new
        return [_completion(ids[i], logprobs[i], finished[i]) for i in range(request.count)]

    async def load(self, weights: Weights) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
        from vllm.lora.request import LoRARequest

        with tempfile.TemporaryDirectory(prefix="afresh-weights-") as folder:
            paths = await asyncio.to_thread(self._write, weights, Path(folder))
            self._serving.clear()
            await self._llm.pause_generation(mode="keep", clear_cache=not self._keep_caches)
            self._salt = f"{weights.generation}-{weights.version}"
            if self._model.lora_rank:
                # One id for every version, since requests in flight carry it.
                await self._llm.add_lora(LoRARequest("policy", 1, folder, load_inplace=True))
                await self._llm.update_weight_version(str(weights.version))
                self._adapter = LoRARequest("policy", 1, folder)
            else:
                await self._llm.start_weight_update()
                await self._llm.update_weights(WeightTransferUpdateRequest({"paths": paths}))
                await self._llm.finish_weight_update(str(weights.version))
            await self._llm.resume_generation()
            self._serving.set()

    async def close(self) -> None:
        self._llm.shutdown()

    def _write(self, weights: Weights, folder: Path) -> list[str]:
        if self._model.lora_rank:
            tensors = {adapter_file_name(name): tensor.clone() for name, tensor in from_chunks(weights.chunks)}
            save_file(tensors, folder / "adapter_model.safetensors")
            config = adapter_config(self._model)
            config.target_modules = {name.split(".")[-3] for name in tensors}
            config.save_pretrained(str(folder))
            return []
        paths = [str(folder / f"{i}.safetensors") for i in range(len(weights.chunks))]
        for path, chunk in zip(paths, weights.chunks, strict=True):
            chunk.tofile(path)
        return paths


def _parameters(request: Request) -> Any:
    from vllm import SamplingParams
    from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind

    sampling = request.sampling
    loop = sampling.loop_repeats and RepetitionDetectionParams(loops.LONGEST, loops.SHORTEST, sampling.loop_repeats)
    return SamplingParams(
        n=request.count,
        seed=request.seed,
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        stop=list(sampling.stop),
        stop_token_ids=sorted(sampling.stop_ids),
        ignore_eos=True,  # the stop ids hold the end tokens, as they do for the other engine
        repetition_detection=loop or None,
        detokenize=bool(sampling.stop),
        extra_args={"sampler": sampling.sampler},
        logprobs=0,
        flat_logprobs=True,
        output_kind=RequestOutputKind.DELTA,
    )


def _completion(ids: list[int], logprobs: list[float], last: Any) -> Completion:
    if last.finish_reason not in _FINISHES or len(logprobs) != len(ids):
        raise RuntimeError(
            f"vLLM gave {len(ids)} tokens and {len(logprobs)} log-probs, ending in {last.finish_reason}."
        )
    versions = [
        0 if span.version == "default" else int(span.version)
        for span in last.weight_versions
        for _ in range(span.start, span.end)
    ]
    return Completion(pack_ints(ids), pack_floats(logprobs), pack_ints(versions), _FINISHES[last.finish_reason])


def _root_cause(error: Exception) -> str:
    """vLLM's engine process only prints why it failed, and Ray sends that to this worker's log."""
    if "root cause above" not in str(error):
        return str(error)
    logs = [Path(f"/proc/self/fd/{number}") for number in (1, 2)]
    lines = [line for log in logs if log.is_file() for line in log.read_text(errors="replace").splitlines()]
    return next((line for line in reversed(lines) if "Error: " in line and "root cause above" not in line), str(error))
