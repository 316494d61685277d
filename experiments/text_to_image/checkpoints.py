"""Checkpoints too large for one process: each rank saves its shard as checkpoints/STEP/RANK-of-RANKS.pt."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support import checkpoint, distributed
from support.checkpoint_store import CheckpointStore, TrainingState
from support.cli import UserError
from support.model_spec import Checkpoint, DataSpec, ModelSpec
from support.parallelize import shard_like


@dataclass
class JoinedShards(Mapping[str, Any]):
    """The ranks' memory-mapped dicts as one. A tensor is concatenated on access, along FSDP's sharded first axis."""

    shards: list[Any]

    def __getitem__(self, key: str) -> Any:
        values = [shard[key] for shard in self.shards]
        if isinstance(values[0], dict):
            return JoinedShards(values)
        return torch.cat(values) if values[0].ndim else values[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shards[0])

    def __len__(self) -> int:
        return len(self.shards[0])


def list_shard_files(step_directory: Path) -> list[Path]:
    """Return each rank's file, or none unless every rank finished its write."""
    for first_path in sorted(step_directory.glob("0-of-*.pt")):
        rank_count = int(first_path.stem.removeprefix("0-of-"))
        paths = [step_directory / f"{rank}-of-{rank_count}.pt" for rank in range(rank_count)]
        if all(path.exists() for path in paths):
            return paths
    return []


def load_shards(step_directory: Path) -> Checkpoint:
    shards = [checkpoint.load_tensors(path) for path in list_shard_files(step_directory)]
    config = shards[0]["config"]
    config.pop("grad_accum", None)  # its default depends on the number of ranks, which may have changed
    options = {key: config[key] for key in ("pipeline", "lora_rank", "text_tokens")}  # --init-from inherits these
    spec = ModelSpec("pipeline", DataSpec(config["image_size"], 0, 0), 0, [], host="text_to_image", options=options)
    opt = shards[0]["opt"] | {"state": JoinedShards(shards)["opt"]["state"]}
    return Checkpoint(shards[0]["step"], spec, {}, config, JoinedShards(shards)["model"], opt)


@torch.no_grad()
def load_trained_weights(model: nn.Module, weights: Any) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(shard_like(weights[name], parameter))


class ShardedStore(CheckpointStore):
    """It holds the trained weights and their optimizer state. An EMA would be a second copy of up to 20B weights."""

    def list_checkpoints(self) -> list[Path]:
        paths = [path for path in self.directory.glob("checkpoints/*") if path.name.isdecimal()]
        return sorted(filter(list_shard_files, paths), key=lambda path: int(path.name))

    def read(self, name: str | Path, model_name: str | None = None) -> Checkpoint:
        """Read a step's directory, or the latest in a run's. Each file is verified by one rank."""
        directory = distributed.run_on_rank_zero(lambda: [Path(name), *ShardedStore(Path(name)).list_checkpoints()][-1])
        if not (paths := list_shard_files(directory)):
            raise UserError(f"{name} is not the directory of a text-to-image run, or it has no checkpoints yet")
        local_paths = paths[distributed.rank :: distributed.world_size]
        distributed.run_on_all_ranks(lambda: [checkpoint.verify_checkpoint(path) for path in local_paths])
        return load_shards(directory)

    def prepare(self, resumed: Checkpoint | None) -> None:
        for path in self.directory.glob("checkpoints/*"):  # a job was killed after only some of its ranks had saved
            if path.name.isdecimal() and not list_shard_files(path):
                self.delete(path)
        for path in self.directory.glob("export-*"):  # one of a later step belongs to a deleted checkpoint
            if (step := path.name.removeprefix("export-")).isdecimal() and int(step) > (resumed.step if resumed else 0):
                backup_path = path.rename(path.with_name(f"earlier-{path.stat().st_mtime_ns}-{path.name}"))
                print(f"moved an earlier run's export to {backup_path}")

    def estimate_bytes(self, state: TrainingState) -> int:
        return 3 * sum(p.nbytes for p in state.model.parameters() if p.requires_grad)  # the weights and two moments

    def restore_weights(self, resumed: Checkpoint, state: TrainingState) -> None:
        load_trained_weights(state.model, resumed.model)

    def snapshot(self, state: TrainingState, must_copy: bool) -> dict[str, Any] | None:
        def copy_shards(tensors: dict[str, Any]) -> dict[str, Tensor]:
            shards = {key: value.to_local() if hasattr(value, "to_local") else value for key, value in tensors.items()}
            return {key: shard.detach().to("cpu", copy=must_copy) for key, shard in shards.items()}

        if distributed.rank and not hasattr(next(state.model.parameters()), "to_local"):  # DDP's replicas are equal
            return None
        weights = {name: parameter for name, parameter in state.model.named_parameters() if parameter.requires_grad}
        moments = {name: copy_shards(values) for name, values in state.get_optimizer_state().items()}
        return {"model": copy_shards(weights), "opt": {"state": moments}}

    def write(self, contents: dict[str, Any]) -> None:
        step_directory = self.directory / "checkpoints" / f"{contents['step']:07d}"
        step_directory.mkdir(parents=True, exist_ok=True)
        shard_count = distributed.world_size if contents["config"]["fsdp"] else 1
        checkpoint.write_checkpoint(step_directory / f"{distributed.rank}-of-{shard_count}.pt", contents)

    def delete(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)  # several ranks may delete it concurrently
