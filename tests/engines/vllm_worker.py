"""vLLM's worker, which also answers the tests' questions."""

import logging.handlers
import os

import torch
from chain_counting import counting_chains
from vllm.logger import _print_info_once
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)

from fusedfp8._calls import settings
from fusedfp8._integrations.serving import startup, storage
from fusedfp8._launch import planner

if torch.cuda.is_available():
    from vllm.v1.worker.gpu_worker import Worker as OwnWorker
else:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.v1.worker.cpu_worker import CPUWorker as OwnWorker

    def as_on_a_gpu(runner):
        """There, an expert layer is one op, into which the compiler does not look."""
        return torch.ops.vllm.moe_forward if runner._shared_experts is None else torch.ops.vllm.moe_forward_shared

    MoERunner._select_forward = as_on_a_gpu


class NotingQueue(startup.Queue):
    def add(self, programs):
        self.jobs |= dict.fromkeys(programs)

    def wait_for(self, problem):
        """Each kernel is compiled when it is first launched."""


class Worker(OwnWorker):
    def load_model(self, **options):
        # Engines follow each other in one process.
        storage._report_once.cache_clear()
        _print_info_once.cache_clear()
        self.log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("vllm.fusedfp8").handlers = [self.log]
        startup._queue = NotingQueue() if "NOTE_KERNELS" in os.environ else None
        planner.before_first_call.clear()
        super().load_model(**options)
        self.logits, self.chains, model = [], counting_chains(), self.get_model()
        compute_logits = model.compute_logits

        def noted_logits(*arguments, **options):
            self.logits.append((logits := compute_logits(*arguments, **options)).float().clone())
            return logits

        model.compute_logits = noted_logits

    def log_lines(self):
        return [record.getMessage() for record in self.log.buffer]

    def queued_kernels(self):
        return [program.text for program in startup._queue.jobs]

    def take_logits(self):
        logits, self.logits = self.logits, []
        return torch.cat(logits).tolist() if logits else []

    def note_hidden_states(self):
        self.hidden_states = []
        self.get_model().register_forward_hook(lambda model, inputs, out: self.hidden_states.append(out.clone()))

    @torch.inference_mode()
    def loss_of_first_prompt(self, tokens):
        logits = self.get_model().compute_logits(self.hidden_states[0][: len(tokens) - 1]).float()
        return torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:], device=logits.device)).item()

    def take_chains(self):
        chains, self.chains[:] = set(self.chains), []
        return sorted(chains)

    def methods(self):
        modules = self.get_model().named_modules()
        return {name: type(each.quant_method).__name__ for name, each in modules if hasattr(each, "quant_method")}

    def addresses(self):
        return {name: each.data_ptr() for name, each in self.get_model().named_parameters()}

    def is_batch_invariant(self):
        return settings.current.batch_invariant

    def error_for_a_sparse_update(self, name, shape):
        patch = CheckpointWeightPatch(name, shape, torch.bfloat16, torch.ones(1), torch.tensor([5]))
        try:
            load_checkpoint_weight_patches(self.get_model(), [patch])
        except ValueError as error:
            return str(error)
