"""transformers' `Trainer` and its subclasses, as one process with the global batch."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast
from unittest import mock

import torch
from torch import nn

from shardplan._torch import modules
from shardplan.adapters import peft_models
from shardplan.adapters.libraries import is_transformers_model
from shardplan.adapters.saving import is_sentence_model
from shardplan.checkpoint.weights import INDEX, ONE_FILE
from shardplan.comm.agreement import failing_together
from shardplan.comm.default_job import default_job
from shardplan.errors import ShardplanError, needing_extra
from shardplan.integrations import preparation
from shardplan.integrations.files import mapping_files, refuse, write_whole
from shardplan.integrations.preparation import Preparation, plain

with needing_extra("trainer"):
    import accelerate  # noqa: F401
    import transformers

from shardplan.integrations.accelerator import Accelerator, detached_state

Class = TypeVar("Class", bound=type)

_log = logging.getLogger(__name__)


def trainer(cls: Class, **settings: Any) -> Class:
    """A subclass of `cls`, which is transformers' `Trainer` or a subclass of it, such as TRL's `SFTTrainer`.

    It takes the same arguments, and on any number of ranks, gives what `cls` gives in one process. So its batch sizes
    are those of the whole job. The keywords are those of `parallelize`: `mesh`, `plan`, `weights` and the settings.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise ShardplanError(
            f"trainer takes the class transformers.Trainer or a subclass of it, not {cls!r:.80}. Write "
            "shardplan.trainer(Trainer)(model=model, args=args)."
        )
    Preparation(settings)
    bases = (cls,) if issubclass(cls, _AsOneProcess) else (_AsOneProcess, cls)
    return cast(Class, type(cls.__name__, bases, {"_settings": settings, "__doc__": cls.__doc__}))


class _TrainersAccelerator(Accelerator):
    @property
    def process_index(self) -> int:
        """TRL seeds by it, and takes its part of a batch by it."""
        return 0


class _AsOneProcess:
    """It stands before the trainer's class. Its checkpoints are that class's own files."""

    _settings: ClassVar[Mapping[str, Any]]
    args: Any
    model: Any
    optimizer: Any
    accelerator: Any
    state: Any

    @property
    def _stock(self) -> Any:
        return super()

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        refuse({name: getattr(args, name) for name in ("fsdp", "deepspeed", "parallelism_config", "save_on_each_node")})
        make = functools.partial(_TrainersAccelerator, cpu=args.device.type == "cpu", **self._settings)
        _forget_ranks(args)
        with mock.patch.object(transformers.trainer, "Accelerator", make):
            self._stock.create_accelerator_and_postprocess()
        args.distributed_state, args.log_on_each_node = detached_state(), False
        args._setup_devices, args._n_gpu = self.accelerator.device, min(args.n_gpu, 1)
        if (job := default_job()).size > 1 and job.rank == 0:
            text = "Shardplan: per_device_train_batch_size=%d is the batch of all %d ranks together."
            _log.warning(text, args.per_device_train_batch_size, job.size)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards go there. With `model_init`, each new model is the main one."""
        self.accelerator._preparation.has_main_model = False
        self.accelerator._preparation.model(model, device)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return plain(self._stock.training_step(*args, **kwargs))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._stock._save_checkpoint(*args, **kwargs)
        preparation.wait_for_all()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model, folder = modules.without_compile(self.model), output_dir or self.args.output_dir
        preparation.check_can_save(model)
        if is_transformers_model(model) or peft_models.is_peft_model(model) or is_sentence_model(model):
            with mock.patch.object(
                self, "is_distributed_loading_by_transformers", True
            ):  # So that all ranks take part.
                self._stock._save(folder, state_dict)
            preparation.wait_for_all()
        else:
            write_whole(state_dict or model.state_dict(), folder, functools.partial(self._stock._save, folder))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        def write(state: Any) -> None:
            with mock.patch.object(self.optimizer, "state_dict", lambda: state):
                self._stock._save_optimizer_and_scheduler(output_dir)

        write_whole(self.optimizer.state_dict(), output_dir, write)

    def _save_rng_state(self, output_dir: str) -> None:
        with failing_together(job := default_job(), f"Saving to {output_dir}", alone=True):
            if job.rank == 0:
                self._stock._save_rng_state(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with mapping_files():
            self._stock._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        stock = functools.partial(self._stock._load_from_checkpoint, resume_from_checkpoint, model)
        self._load(Path(resume_from_checkpoint), model or self.model, stock)

    def _load_best_model(self) -> None:
        self._load(Path(self.state.best_model_checkpoint), self.model, self._stock._load_best_model)

    def _load(self, folder: Path, model: nn.Module, stock: Any) -> None:
        """Each rank reads its part of a whole model. Adapters are left to peft."""
        if (folder / ONE_FILE).is_file() or (folder / INDEX).is_file():
            preparation.load_weights_into(modules.without_compile(model), folder)
        else:
            preparation.load_into(model, stock)


def _forget_ranks(args: Any) -> None:
    """The configs of TRL's online trainers have multiplied their batch by the number of ranks."""
    if args.world_size > 1 and getattr(args, "generation_batch_size", None) and hasattr(args, "steps_per_generation"):
        args.generation_batch_size = args.per_device_train_batch_size * args.steps_per_generation
        if args.generation_batch_size % args.num_generations:
            raise ShardplanError(
                f"All ranks together generate per_device_train_batch_size × steps_per_generation = "
                f"{args.generation_batch_size} rows, which num_generations={args.num_generations} does not divide. "
                "Set per_device_train_batch_size to the batch of the whole job."
            )
