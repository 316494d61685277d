"""Run: what a training loop calls to resume, count steps, log, validate, save and stop. It learns nothing."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from support import distributed, parallelize, validation
from support.checkpoint import FORMAT
from support.checkpoint_store import CheckpointWriter, TrainingState
from support.cli import UserError
from support.config import RunConfig, check_resume_config, get_method_settings, serialize_flags
from support.data.loader import Loader
from support.data.vae import VAE
from support.distributed import print_on_rank_zero, run_on_rank_zero, seed_torch
from support.metrics import DivergenceDetector, MetricLogger, ProgressBar, Record, format_record
from support.model_spec import ModelSpec, check_capacity, make_example_inputs
from support.precision import autocast
from support.pretrained import load_pretrained_weights
from support.solvers import Sampler
from support.step_counter import StepCounter


class Run:
    state: TrainingState  # set by keep()

    def __init__(self, config: RunConfig, data: Loader, **spec_fields: Any) -> None:
        """Lock the run's directory. `spec_fields` are the fields of ModelSpec that the method determines."""
        args, resumed, directory = config.args, config.resumed, config.store.directory
        if "labels" in config.explicit_keys and args.labels and not (data.num_classes or data.space.condition_shape):
            raise UserError(f"--labels needs classes or conditions, and {args.data_path} has none: pass --no-labels")
        self.config = config
        self.data = data
        self.device = config.device
        self.precision = config.precision
        steps_in_epochs = math.ceil(args.epochs * len(data) / args.global_batch_size) if args.epochs else None
        self.last_step: int = min(filter(None, (args.max_steps, steps_in_epochs)))
        self.is_compiled = parallelize.should_compile(args.compile, self.device, self.last_step)
        # Replaying a CUDA graph overwrites its outputs, which is only known to be safe with one plain pass a step.
        is_plain = distributed.world_size == args.grad_accum == 1 and not args.grad_checkpointing
        self.uses_cuda_graphs = self.is_compiled and self.device.type == "cuda" and is_plain

        # `metadata` is the `config` of every checkpoint. A method may add what its sampler needs.
        self.metadata = serialize_flags(args) | data.get_fingerprint() | {"max_steps": self.last_step}
        changes = check_resume_config(directory, resumed.config, self.metadata) if resumed else []
        earlier_options = config.earlier.spec.options if config.earlier else {}
        self.spec = ModelSpec.from_config(earlier_options | self.metadata | data.get_spec_fields() | spec_fields)
        self.metadata |= self.spec.to_config()

        step = resumed.step if resumed else 0
        self.counter = StepCounter(step, self.last_step, args.ckpt_every)
        self.writer = CheckpointWriter(config.store, self.counter, args.keep_last)
        self.logger = MetricLogger(directory, step, args.global_batch_size, changes)
        self.detector = DivergenceDetector((resumed.opt if resumed else None) or {})
        # A signal may have saved the resumed checkpoint while the loss was high. It is then not a good one.
        self.unstable_step = step if self.detector.count_high_losses() else None

    # -----------------------------------------------------------------------------------------------------------------
    # Setting up the network

    @contextmanager
    def building(self) -> Iterator[None]:
        """Construct the network in this context: it is on the run's device, and its weights follow from the seed."""
        seed_torch(self.config.args.global_seed)
        with self.device:
            yield

    def initialize(self, model: nn.Module) -> None:
        """Check the network against the data, and load the weights of --init-from, if there are any."""
        if not self.config.resumed:
            check_capacity(model, self.spec)
        if self.config.parent:
            load_pretrained_weights(self.config.parent, model, self.spec)

    def distribute(self, model: nn.Module, ema: nn.Module) -> nn.Module:
        """Return the network to call in the loop: `model`, compiled and parallelized as the flags specify."""
        args = self.config.args
        uses_ddp = distributed.world_size > 1 and not args.fsdp
        find_unused = uses_ddp and parallelize.has_unused_parameters(model, make_example_inputs(self.spec, self.device))
        if self.is_compiled:
            parallelize.compile_blocks(parallelize.find_blocks(model), self.uses_cuda_graphs)
        if args.grad_checkpointing:
            parallelize.enable_recomputation(model)
        if args.fsdp and distributed.world_size > 1:
            for network in ema, model:
                parallelize.shard_model(network, self.device, self.precision)
        return parallelize.wrap_ddp(model, find_unused) if uses_ddp else model

    def keep(self, *optimizers: Optimizer, scaler: GradScaler, model: nn.Module, ema: nn.Module | None = None) -> None:
        """Restore these objects now, if the run resumes, and save them in every checkpoint."""
        self.state = TrainingState(model, ema, optimizers, scaler)
        self.metadata["optimizer"] = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
        store, resumed = self.config.store, self.config.resumed
        if resumed and resumed.opt:
            saved_config = self.metadata | {"optimizer": resumed.config.get("optimizer", "AdamW")}
            check_resume_config(store.directory, saved_config, self.metadata)
            store.restore_weights(resumed, self.state)
            self.state.restore_optimizers(resumed.opt)
        required_bytes = 0 if self.counter.is_finished() else store.estimate_bytes(self.state)
        run_on_rank_zero(lambda: self.writer.prepare(resumed, required_bytes, should_prune=not self.unstable_step))
        if self.config.earlier:
            self.config.earlier.release_tensors()
        self.print_summary()

    def print_summary(self) -> None:
        directory, step = self.config.store.directory, self.counter.step
        size = f"{sum(parameter.numel() for parameter in self.state.model.parameters()) / 1e6:.1f}M parameters"
        execution = f"{distributed.world_size} x {self.device.type}, {self.precision}" + ", compiled" * self.is_compiled
        destination = f"resuming {directory} at step {step}" if step else f"writing to {directory}"
        settings = ", ".join(f"{key} {value}" for key, value in get_method_settings(self.metadata).items())
        print_on_rank_zero(f"{self.spec.model}, {size}; {execution}; {destination}")
        print_on_rank_zero(f"{self.metadata['method']}: {settings}")
        if changes := self.logger.extra_fields.get("changed"):
            print_on_rank_zero(f"from step {step + 1}: {'; '.join(changes)}")
        if self.device.type == "cpu" and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
            print_on_rank_zero("this machine has an NVIDIA driver, but torch is a CPU-only build: install a CUDA build")

    # -----------------------------------------------------------------------------------------------------------------
    # The loop

    def steps(self) -> Iterator[int]:
        """Yield the remaining steps, from 1. torch is seeded before each, identically on every rank.

        After the loop's body, the step is logged and saved if that is due. A stop signal makes it due.
        """
        args, counter = self.config.args, self.counter
        self.data.prepare()  # the first run on a data set builds its cache here
        run_on_rank_zero(lambda: self.logger.open(args.loggers, self.metadata))
        counter.install_signal_handlers()
        self.logger.start_time = time.perf_counter()
        with ProgressBar("step", self.last_step, counter.step, "step") as progress:
            while not counter.is_finished():
                counter.step += 1
                seed_torch(args.stream_seed, counter.step)
                yield counter.step
                progress.advance()
                has_val_loss = "val_loss" in self.logger.extra_fields
                if counter.should_save_checkpoint() or counter.is_step_due(args.log_every) or has_val_loss:
                    self.log_and_save(progress)
        self.writer.wait()
        if counter.step < self.last_step:
            print_on_rank_zero(f"stopped at step {counter.step}, which is saved: the same command resumes")
            raise SystemExit(128 + counter.stop_reason)
        print_on_rank_zero(f"done: {self.config.store.directory} is at step {counter.step}")

    def log_and_save(self, progress: ProgressBar) -> None:
        counter = self.counter
        record = self.logger.make_record(counter.step, float(self.state.get_groups()[0]["lr"]), self.detector)
        if counter.should_save_checkpoint():
            record["weight_norm"] = self.state.compute_weight_norm()
        progress.report(format_record(record))
        self.writer.check_ownership(self.take_snapshot)
        self.logger.write(record)
        self.check_divergence(record)
        # While the loss is over the limit, a periodic checkpoint is omitted, and a final one evicts no other.
        is_stable = not self.detector.count_high_losses()
        if counter.is_finished() or (counter.should_save_checkpoint() and is_stable):
            self.writer.write_in_background(self.take_snapshot, should_prune=is_stable)
        self.logger.start_time = time.perf_counter()

    def check_divergence(self, record: Record) -> None:
        if not (error := self.detector.get_error(record, self.last_step)):
            return
        self.writer.wait()
        paths = run_on_rank_zero(self.config.store.list_checkpoints)
        paths = [path for path in paths if int(path.stem) != self.unstable_step]
        remedy = f"The last good checkpoint is {paths[-1]}: resume" if paths else "It has no checkpoint: start again"
        raise UserError(f"{error}, so step {record['step']} is not saved. {remedy} with a lower --lr or --grad-clip")

    def take_snapshot(self) -> dict[str, Any] | None:
        if contents := self.config.store.snapshot(self.state, must_copy=not self.counter.is_finished()):
            contents |= {"format": FORMAT, "step": self.counter.step, "config": dict(self.metadata)}
            contents["opt"] |= self.state.get_scalars() | self.detector.state_dict()
        return contents

    @contextmanager
    def forward_pass(self, net: nn.Module, batch_slice: slice) -> Iterator[None]:
        """Enable mixed precision, and seed the network's own random numbers, such as dropout, for this micro-batch."""
        seed_torch(self.config.args.stream_seed, self.counter.step, 1 + batch_slice.start)
        if isinstance(net, DistributedDataParallel):  # gradients are reduced after a rank's last micro-batch only
            net.require_backward_grad_sync = batch_slice.stop % self.data.local_batch_size == 0
        if self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with autocast(self.device, self.precision):
            yield

    def track(self, **values: Tensor) -> None:
        """Add each value's mean, over the calls and the ranks, to the next log record."""
        self.logger.buffer.add(self.counter.step, values)

    def skip_unless_finite(self, gradient_norm: Tensor) -> None:
        """If `gradient_norm` is not finite, make the next step of every optimizer a no-op, on every rank."""
        gradient_norm = parallelize.get_full_tensor(gradient_norm)
        self.track(grad_norm=gradient_norm)
        self.state.skip_step_if(~(gradient_norm < math.inf))

    # -----------------------------------------------------------------------------------------------------------------
    # Evaluation

    def validate(self, compute_loss: Callable[..., Tensor]) -> None:
        """Log the mean of compute_loss(x0, x1, t, y) over the validation data as val_loss."""
        with suppress(InterruptedError), self.evaluation_context():
            loss = validation.compute_mean_loss(self.data, self.counter.make_interruptible(compute_loss))
            self.logger.extra_fields["val_loss"] = loss

    def preview(self, sampler: Sampler, vae: VAE | None = None, time_shift: float = 1.0) -> None:
        with suppress(InterruptedError), self.evaluation_context():
            drift = self.counter.make_interruptible(sampler.drift)
            x = validation.sample_preview(drift, sampler.jump_times, self.spec, self.data, time_shift)
            path = self.config.store.directory / "samples" / f"{self.counter.step:07d}"
            if self.writer.owns_directory():
                run_on_rank_zero(lambda: validation.write_preview(path, x, self.spec.space, vae or self.data.vae))

    @contextmanager
    def evaluation_context(self) -> Iterator[None]:
        """Evaluate in mixed precision and without gradients. The duration is excluded from images_per_s."""
        start_time = time.perf_counter()
        if distributed.world_size > 1 and self.state.ema is not None:  # checkpoints hold rank 0's batch-norm statistics
            for buffer in self.state.ema.buffers():
                torch.distributed.broadcast(buffer, src=0)
        with torch.no_grad(), autocast(self.device, self.precision):
            yield
        self.logger.start_time += time.perf_counter() - start_time
