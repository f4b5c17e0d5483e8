"""vLLM's CPU worker, which also answers the tests' questions."""

import logging.handlers
import os

import torch
import vllm_on_cpu
from vllm.logger import _print_info_once
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)
from vllm.v1.worker.cpu_worker import CPUWorker

from fusedfp8._calls import settings
from fusedfp8._integrations.serving import startup, storage


class NotingQueue(startup.Queue):
    def add(self, programs):
        self.jobs |= dict.fromkeys(programs)


class Worker(CPUWorker):
    def load_model(self, **options):
        # Engines follow each other in one process.
        storage._report_once.cache_clear()
        _print_info_once.cache_clear()
        self.log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("vllm.fusedfp8").handlers = [self.log]
        startup._queue = NotingQueue() if "NOTE_KERNELS" in os.environ else None
        super().load_model(**options)

    def log_lines(self):
        return [record.getMessage() for record in self.log.buffer]

    def queued_kernels(self):
        return [program.text for program in startup._queue.jobs]

    def take_logits(self):
        logits, vllm_on_cpu.sampled_logits[:] = list(vllm_on_cpu.sampled_logits), []
        return torch.cat(logits).tolist() if logits else []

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
