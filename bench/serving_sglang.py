"""SGLang as bench/serving.py times it. Its model runs in a scheduler's process, so the busy clock is started there."""

import argparse
import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from clocks import BusyClock, Clock
from fp8moe.integrations.sglang import NAME, register
from steps import LONGEST_SEQUENCE, Engine, Sizes


class Sglang(Engine):
    def __init__(self, folder: str, has_flag: bool, arguments: argparse.Namespace) -> None:
        from sglang.srt.entrypoints import engine

        class WithProbe(engine.Engine):  # type: ignore[misc]
            run_scheduler_process_func = staticmethod(run_scheduler)

        register()
        self._reply, sizes = Path(tempfile.mkdtemp(dir=folder), "reply.json"), Sizes.of(arguments)
        # torch's TCP store would listen on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = self._reply.with_name("ranks").as_uri()
        settings = {
            **{"model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True, "grammar_backend": "none"},
            **{"moe_runner_backend": NAME if has_flag else "auto", "attention_backend": arguments.attention_backend},
            **{"context_length": LONGEST_SEQUENCE, "max_running_requests": sizes.sequences, "random_seed": 0},
            **{"chunked_prefill_size": sizes.step_tokens, "max_prefill_tokens": 2 * sizes.step_tokens},
            **{"max_total_tokens": sizes.cached_tokens, "mem_fraction_static": 0.97},  # the first is the limit
            **{"disable_radix_cache": True, "cuda_graph_bs_decode": arguments.decode},
        }
        self._engine = WithProbe(**settings | arguments.engine_arguments)
        self.vocabulary = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
        torch.manual_seed(0)

    def experts(self) -> str:
        return str(self.ask("experts"))

    def generation(self, prompts: list[list[int]], decoded_tokens: int) -> Callable[[], object]:
        # Asked for even one token, the scheduler would start a step of decoding before it sees that it is done.
        sampling = {"max_new_tokens": decoded_tokens and 1 + decoded_tokens, "ignore_eos": True}
        return functools.partial(self._engine.generate, input_ids=prompts, sampling_params=sampling)

    def busy_clock(self) -> Clock:
        return SchedulersClock(self)

    def ask(self, question: str) -> Any:
        """Calls a method of the scheduler's `Probe`. SGLang's calls return nothing, so the result comes in a file."""
        self._engine.collective_rpc("answer", question=question, reply=str(self._reply))
        return json.loads(self._reply.read_text())


class SchedulersClock:
    def __init__(self, engine: Sglang) -> None:
        self._engine = engine

    def start(self) -> None:
        self._engine.ask("start")

    def stop_ms(self) -> float:
        return float(self._engine.ask("stop_ms"))


class Probe(BusyClock):
    def answer(self, scheduler: Any, question: str, reply: str) -> None:
        self._model = scheduler.tp_worker.model_runner.model
        Path(reply).write_text(json.dumps(getattr(self, question)()))

    def experts(self) -> str:
        method = self._model.model.layers[0].mlp.experts.quant_method
        if packed := getattr(method, "packed", None):
            return f"{NAME} {packed.backend}"
        runner = getattr(method, "runner", None)
        return str(runner.runner_backend.value) if runner else type(method).__name__


def run_scheduler(*arguments: Any, **options: Any) -> None:
    from sglang.srt.managers import scheduler

    register()
    probe = Probe()
    scheduler.Scheduler.answer = lambda self, **call: probe.answer(self, **call)
    scheduler.run_scheduler_process(*arguments, **options)
