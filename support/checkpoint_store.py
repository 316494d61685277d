"""The state of a run, the store that keeps it in the run's directory, and the thread that writes to the store."""

import copy
import math
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from support import checkpoint, distributed
from support.cli import UserError, exit_stack
from support.filesystem import DirectoryLock, check_disk_space, remove_stale_files, rename_to_backup
from support.model_spec import Checkpoint
from support.parallelize import get_full_tensor, shard_like
from support.step_counter import SAVE_FAILED, StepCounter

Snapshot = dict[str, Any] | None  # what one rank writes for a checkpoint, if anything


class TrainingState:
    """The objects that a checkpoint saves. Optimizer state is keyed by parameter name, however it is sharded."""

    def __init__(
        self, model: nn.Module, ema: nn.Module | None, optimizers: Sequence[Optimizer], scaler: GradScaler
    ) -> None:
        self.model = model
        self.ema = ema
        self.optimizers = optimizers
        self.scaler = scaler
        self.parameter_names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self.initial_groups = [dict(group) for group in self.get_groups()]
        if any(parameter not in self.parameter_names for group in self.get_groups() for parameter in group["params"]):
            raise UserError("only the model and its EMA are saved: make every trained parameter a part of the model")

    def get_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def compute_weight_norm(self) -> float:
        """It is NaN if a buffer is, as a batch norm's is after an overflow. Every rank must call this."""
        norm = float(get_full_tensor(nn.utils.get_total_norm(self.model.parameters())))
        has_nan_buffer = distributed.all_reduce_max(int(any(buffer.isnan().any() for buffer in self.model.buffers())))
        return math.nan if has_nan_buffer else norm

    def skip_step_if(self, condition: Tensor) -> None:
        optimizer, *others = self.optimizers
        if optimizer.defaults.get("fused") and not others:  # it reads this on the device, without synchronizing
            optimizer.found_inf = condition.float()  # type: ignore[attr-defined]
        elif condition:
            for optimizer in self.optimizers:
                optimizer.zero_grad()

    def get_optimizer_state(self) -> dict[str, dict[str, Any]]:
        states = {parameter: state for optimizer in self.optimizers for parameter, state in optimizer.state.items()}
        return {name: states[parameter] for parameter, name in self.parameter_names.items() if states.get(parameter)}

    def get_scalars(self) -> dict[str, Any]:
        """Return the loss scale, and the running values that some optimizers keep among their hyperparameters."""
        groups = [
            {key: copy.copy(value) for key, value in group.items() if key != "params" and value != initial.get(key)}
            for group, initial in zip(self.get_groups(), self.initial_groups, strict=True)
        ]
        return {"groups": groups, "scale": torch.tensor(self.scaler.get_scale()), "scaler": self.scaler.state_dict()}

    def restore_optimizers(self, opt: dict[str, Any]) -> None:
        """`opt` is a checkpoint's: the result of get_scalars(), with that of get_optimizer_state() as "state"."""

        def copy_value(value: Any, parameter: Tensor) -> Any:
            is_per_element = isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
            return shard_like(value, parameter) if is_per_element else copy.deepcopy(value)

        for optimizer in self.optimizers:
            state_dict = optimizer.state_dict()  # its hyperparameters are the script's current ones
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, parameter in enumerate(parameters):
                if state := opt["state"].get(self.parameter_names[parameter]):
                    state_dict["state"][index] = {key: copy_value(value, parameter) for key, value in state.items()}
            optimizer.load_state_dict(state_dict)
        for group, values in zip(self.get_groups(), opt.get("groups", []), strict=False):
            group.update(values)
        if opt["scale"] != 1:  # on other hardware, --precision auto may have been another type
            scaler_state = {"scale": float(opt["scale"])} | opt.get("scaler", {})
            self.scaler.load_state_dict(self.scaler.state_dict() | scaler_state)


class CheckpointStore:
    """One file a step, written by rank 0, and ema.safetensors. resolve_config() also takes a subclass."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_checkpoints(self) -> list[Path]:
        """Return the complete checkpoints, oldest first, each named by its step."""
        return checkpoint.list_checkpoints(self.directory / "checkpoints")

    def read(self, name: str | Path, model_name: str | None = None) -> Checkpoint:
        """Read one of this run's checkpoints or --init-from, on all ranks together."""
        return checkpoint.read_checkpoint(checkpoint.resolve_checkpoint_path(name), model_name)

    def prepare(self, resumed: Checkpoint | None) -> None:
        """On rank 0, before the first step: clean up after a killed job, and back up an earlier run's EMA."""
        remove_stale_files(self.directory / "checkpoints")
        ema_path = self.directory / checkpoint.EMA_FILE
        ema_step = checkpoint.read_safetensors_step(ema_path)
        if not resumed or ema_step is None or ema_step > resumed.step:
            rename_to_backup(ema_path)
        if resumed and ema_step != resumed.step:
            checkpoint.write_safetensors(ema_path, resumed.step, resumed.config, resumed.ema, resumed.buffers)

    def estimate_bytes(self, state: TrainingState) -> int:
        return 5 * sum(parameter.nbytes for parameter in state.model.parameters())  # weights, two moments, two EMAs

    def restore_weights(self, resumed: Checkpoint, state: TrainingState) -> None:
        assert resumed.model and state.ema is not None
        for network, weights in (state.model, resumed.model), (state.ema, resumed.ema):
            sharded = {key: value for key, value in network.state_dict().items() if hasattr(value, "device_mesh")}
            shards = {key: shard_like(value, sharded[key]) for key, value in weights.items() if key in sharded}
            checkpoint.load_state_dict(network, weights | shards, resumed.buffers)

    def snapshot(self, state: TrainingState, must_copy: bool) -> Snapshot:
        """Return what this rank writes, in host memory. With `must_copy`, training continues during the write."""

        def gather(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: gather(item) for key, item in value.items()}
            value = get_full_tensor(value)  # a collective under FSDP, so the other ranks call it too
            if distributed.rank > 0:
                return None
            return value.detach().to("cpu", copy=must_copy) if torch.is_tensor(value) else copy.deepcopy(value)

        assert state.ema is not None
        weights = state.model.state_dict()
        contents = {"model": weights, "ema": state.ema.state_dict(), "opt": {"state": state.get_optimizer_state()}}
        if buffers := {key: value for key, value in state.model.named_buffers() if key not in weights}:
            contents["buffers"] = buffers
        contents = gather(contents)
        return contents if distributed.rank == 0 else None

    def write(self, contents: dict[str, Any]) -> None:
        step = contents["step"]
        checkpoint.write_checkpoint(self.directory / "checkpoints" / f"{step:07d}.pt", contents)
        ema_path = self.directory / checkpoint.EMA_FILE
        checkpoint.write_safetensors(ema_path, step, contents["config"], contents["ema"], contents.get("buffers", {}))

    def delete(self, path: Path) -> None:
        path.unlink()


class CheckpointWriter:
    """Holds the lock on a store's directory, writes to it in the background, and applies --keep-last."""

    def __init__(self, store: CheckpointStore, counter: StepCounter, keep_last: int | None) -> None:
        self.store = store
        self.counter = counter
        self.keep_last = keep_last
        self.lock: DirectoryLock | None = None  # on rank 0
        distributed.run_on_rank_zero(self.acquire_lock)
        self.pool = exit_stack.enter_context(ThreadPoolExecutor(1))
        self.pending_write: Future[None] = self.pool.submit(lambda: None)

    def acquire_lock(self) -> None:
        directory = self.store.directory
        self.lock = DirectoryLock(directory, "--results-dir")
        if any(int(path.stem) > self.counter.step for path in self.store.list_checkpoints()):
            raise UserError(f"another job has just saved to {directory}: run this again to resume from there")

    def owns_directory(self) -> bool:
        return distributed.run_on_rank_zero(lambda: self.lock is not None and self.lock.is_valid())

    def prepare(self, resumed: Checkpoint | None, required_bytes: int, should_prune: bool) -> None:
        """On rank 0, before the first step."""
        if should_prune:
            self.prune()
        check_disk_space(self.store.directory, required_bytes, "one checkpoint must fit into --results-dir")
        self.store.prepare(resumed)

    def prune(self) -> None:
        for path in self.store.list_checkpoints()[: -self.keep_last] if self.keep_last else []:
            self.store.delete(path)

    def write_in_background(self, take_snapshot: Callable[[], Snapshot], should_prune: bool) -> None:
        """A failed write stops the run after its current step, and wait() then raises the error."""

        def write(contents: dict[str, Any]) -> None:
            try:
                self.store.write(contents)
                if should_prune:
                    self.prune()
            except Exception:
                self.counter.request_stop(SAVE_FAILED)
                raise

        self.wait()  # one snapshot in memory at a time
        if contents := take_snapshot():
            self.pending_write = self.pool.submit(write, contents)

    def wait(self) -> None:
        """Wait for every rank's write, and raise its error."""
        distributed.run_on_all_ranks(self.pending_write.result)

    def check_ownership(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """If the directory is no longer this run's, save into a new sibling of it and raise an error."""
        if self.owns_directory():
            return
        contents, directory = take_snapshot(), self.store.directory.absolute()
        directory.parent.mkdir(parents=True, exist_ok=True)
        sibling = distributed.run_on_rank_zero(lambda: tempfile.mkdtemp("", f"{directory.name}-", directory.parent))
        distributed.run_on_all_ranks(lambda: type(self.store)(Path(sibling)).write(contents) if contents else None)
        raise UserError(
            f"{self.store.directory} was moved or deleted during the run. Step {self.counter.step} is saved in "
            f"{sibling}: pass that as --results-dir to resume"
        )
