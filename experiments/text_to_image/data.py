"""Captioned images: the core's cache of latents, and a second cache of the captions' embeddings."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from experiments.text_to_image.pipelines import SD3, TextInputs
from support import distributed
from support.cli import UserError, format_truncated_list
from support.config import RunConfig
from support.data.arrays import ShardedArray
from support.data.cache import build_cache, is_complete, open_cache
from support.data.datasets import open_images, print_summary
from support.data.labels import CAPTION_COLUMNS, FILE_COLUMNS, decode_text, find_column, normalize_path, read_table
from support.data.loader import Loader
from support.filesystem import compute_digest

TABLE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), str(path)).replace("\r\n", "\n").replace("\r", "\n").strip()


def check_text(text: Any, location: Path | str) -> str:
    """Return a caption or a prompt that a tokenizer accepts."""
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"{location}: the text is empty or not a string")
    if text.encode(errors="replace").decode() != text:
        raise UserError(f"{location}: the text has an unpaired surrogate (\\ud800 to \\udfff): remove it")
    return text.strip()


def read_captions(images: list[Path], root: Path) -> list[str]:
    """Read the .txt file beside each image, and the tables in its directory and above. They must agree."""
    keys = [(normalize_path(str(image)), normalize_path(str(image.with_suffix("")))) for image in images]
    locations: dict[str, dict[str, str]] = defaultdict(dict)  # path with or without suffix -> caption -> location
    all_keys = {key for pair in keys for key in pair}
    directories = {parent for image in images for parent in image.parents if parent.is_relative_to(root)}
    for path in sorted(path for directory in directories for path in directory.iterdir()):
        if path.name.lower() in TABLE_NAMES:
            for number, row in enumerate(read_table(path.name, path.read_bytes(), str(path)), 1):
                name, text = (row.get(find_column(row, names) or "") for names in (FILE_COLUMNS, CAPTION_COLUMNS))
                if name and text:  # a table may hold only labels
                    key, location = normalize_path(str(path.parent / str(name).strip())), f"{path}, row {number}"
                    locations[key][check_text(text, location)] = location
        elif path.suffix.lower() == ".txt" and (key := normalize_path(str(path.with_suffix("")))) in all_keys:
            locations[key] |= {text: str(path)} if (text := read_text(path)) else {}

    captions = {str(image): locations[name] | locations[stem] for image, (name, stem) in zip(images, keys, strict=True)}
    for name, candidates in captions.items():
        if len(candidates) > 1:
            raise UserError(f"{name} has different captions in {' and '.join(candidates.values())}: keep one")
    if missing := [name for name, candidates in captions.items() if not candidates]:
        raise UserError(
            f"no caption for {format_truncated_list(missing)}: write it in a .txt file of the image's name, or add a "
            "row with file_name and text to metadata.jsonl or metadata.csv"
        )
    return [text for (text,) in captions.values()]


class CaptionLoader(Loader):
    """Its y is the transformer's text inputs, in which --label-dropout has already replaced captions by ""."""

    def __init__(self, name: str, split: str, base_model: SD3, config: RunConfig) -> None:
        self.args = args = config.args
        self.base_model = base_model
        precision = "fp32" if args.precision == "fp32" else "tf32"  # these VAEs overflow in float16
        # SD 3.5's pipeline uses one scale and shift, even if its VAE's config has per-channel statistics.
        vae = base_model.vae_class(str(base_model.directory / "vae"), config.device, precision, per_channel=False)
        dataset: Any = open_images(name, split, False, args, vae)
        self.source = dataset.samples.source
        if not isinstance(next(self.source.get_items([0])), Path):
            raise UserError(f"{name} must be a directory of image files with captions")
        image_paths = list(self.source.get_items(range(len(self.source))))
        self.captions = distributed.run_on_rank_zero(lambda: read_captions(image_paths, Path(name)))
        dataset.fingerprint["data_labels"] = compute_digest(self.captions)
        print_summary(name, dataset)
        seed = args.stream_seed
        super().__init__(dataset, vae, args.global_batch_size, args.grad_accum, args.flip, seed, args.num_workers)

    @cached_property
    def text_rows(self) -> ShardedArray:
        """One row for each caption, and a last one for the empty caption."""
        texts, max_tokens = [*self.captions, ""], self.args.text_tokens
        # Format 1 also allows a key of the encoders' paths and mtimes, instead of their content.
        mtimes = [(str(path), path.stat().st_mtime_ns) for path in sorted(self.base_model.directory.glob("t[eo]*/*"))]
        for key in mtimes, self.base_model.text_fingerprint:
            name = f"{self.source.name[:40]}-text-{compute_digest(texts, key, max_tokens)}"
            if is_complete(directory := Path(self.args.cache_dir, name)):
                return open_cache(directory)[0]
        pipeline = self.base_model.load_pipeline(self.device, transformer=None, vae=None)

        @torch.no_grad()
        def embed_text(index: int) -> np.ndarray:
            row = self.base_model.embed_caption(pipeline, texts[index], max_tokens).half()
            if not row.isfinite().all():
                raise UserError(f"the text encoder's output for {texts[index][:60]!r} overflows float16")
            return row.cpu().numpy()

        return build_cache(directory, np.zeros(len(texts)), embed_text(-1).shape, "<f2", partial(map, embed_text))

    def prepare(self) -> None:
        super().prepare()
        vars(self.vae).pop("model", None)  # free its device memory
        _ = self.text_rows

    def read_text_inputs(self, indices: np.ndarray) -> TextInputs:
        text = self.base_model.unpack_rows(torch.from_numpy(self.text_rows[indices]).float())
        return {key: distributed.copy_to_device(value.contiguous(), self.device) for key, value in text.items()}

    def batches(self, step: int) -> Iterator[tuple[slice, Tensor, Any]]:
        """Captions are dropped on the host, so that their lengths are known without synchronizing."""
        indices, _ = self.get_indices((step - 1) * self.batch_size, self.batch_size)
        drop_mask = np.random.default_rng([self.seed, step, 1]).random(self.batch_size) < self.args.label_dropout
        for batch_slice, x1, _ in super().batches(step):
            yield batch_slice, x1, self.read_text_inputs(np.where(drop_mask, len(self), indices)[batch_slice])

    def get_fixed_batch(self, indices: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Any]:
        return *super().get_fixed_batch(indices)[:3], self.read_text_inputs(indices)


def open_captioned_data(base_model: SD3, config: RunConfig) -> CaptionLoader:
    data = CaptionLoader(config.args.data_path, "train", base_model, config)
    if config.args.eval_every:
        data.validation_data = CaptionLoader(config.args.val_path, "validation", base_model, config)
        if data.validation_data.dataset.is_within(data.dataset):
            raise UserError(f"--val-path {config.args.val_path} holds training data: pass other data")
    # Format 1 also allows one digest for the images and the captions.
    if config.resumed and config.resumed.config["data_id"] == compute_digest(data.source.fingerprint, data.captions):
        config.resumed.config |= {key: data.dataset.fingerprint[key] for key in ("data_id", "data_labels")}
    return data
