"""The `sample` command: the stock pipeline generates a benchmark's images, in the layout that its evaluator reads."""

import json
import re
from argparse import Namespace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments.text_to_image.data import check_text, read_text
from experiments.text_to_image.pipelines import hash_directories, open_base_model
from sample import MAX_FIXED_STEPS
from support import cli, distributed
from support.cli import UserError, import_optional, make_number_parser, parse_path
from support.data.images import read_image, write_png
from support.data.labels import CAPTION_COLUMNS, find_column, read_table
from support.filesystem import compute_digest, open_atomic
from support.sample_writer import SampleWriter, get_image_path, read_protocol

LORA_FILE = "pytorch_lora_weights.safetensors"
IMAGES_PER_PROMPT = {"geneval": 4, "dpg": 4, "compbench": 10}
MAX_NAME_BYTES = 230

Prompt = tuple[str, Any]  # the text, and GenEval's record or else the stem of the output files


def read_geneval_prompts(path: Path) -> list[Prompt]:
    records = enumerate(read_table("evaluation_metadata.jsonl", path.read_bytes(), str(path)), 1)
    return [(check_text(record.get("prompt"), f"{path}, prompt {number}"), record) for number, record in records]


def read_dpg_prompts(directory: Path) -> list[Prompt]:
    if not directory.is_dir():
        raise UserError(f"--layout dpg takes a directory with a .txt file for each prompt, got {directory}")
    paths: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*.txt", case_sensitive=False)):
        if paths.setdefault(path.stem, path) != path:
            raise UserError(f"{paths[path.stem]} and {path} would both be written to {path.stem}.png: rename one")
    return [(check_text(read_text(path), path), stem) for stem, path in paths.items()]


def read_compbench_prompts(path: Path) -> list[Prompt]:
    """The evaluator parses each prompt from an image's file name, up to the first underscore."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    has_header = lines and find_column(re.split("[,;\t]", lines[0]), CAPTION_COLUMNS)
    has_json = any(re.match(r'\{\s*("|$)|\[\s*([{"]|$)', line) for line in lines)
    if has_header or has_json or path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
        raise UserError(f"{path} is a table or JSON, and --layout compbench takes plain text, one prompt per line")
    if long_lines := [line for line in lines if len(line.encode()) > MAX_NAME_BYTES]:
        raise UserError(f"{path}: a prompt exceeds {MAX_NAME_BYTES} bytes, a file name's limit: {long_lines[0][:60]}")
    return [(line, re.sub(r"[/\\_]", " ", line)) for line in lines]


PROMPT_READERS = {"geneval": read_geneval_prompts, "dpg": read_dpg_prompts, "compbench": read_compbench_prompts}


def write_layout(directory: Path, layout: str, prompts: list[Prompt], image_directory: Path) -> None:
    """`image_directory` has IMAGES_PER_PROMPT consecutive images for each prompt."""

    def write_file(name: str, content: bytes) -> None:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(directory / name, fsync=False) as file:
            file.write(content)

    directory.mkdir(exist_ok=True)
    count = IMAGES_PER_PROMPT[layout]
    for prompt_index, (_, identifier) in enumerate(prompts):
        paths = [get_image_path(image_directory, prompt_index * count + index) for index in range(count)]
        if layout == "dpg":
            tiles = [read_image(path) for path in paths]
            write_png(directory / f"{identifier}.png", np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]))
        elif layout == "geneval":
            write_file(f"{prompt_index:05d}/metadata.jsonl", json.dumps(identifier).encode())
            for index, path in enumerate(paths):
                write_file(f"{prompt_index:05d}/samples/{index:04d}.png", path.read_bytes())
        else:
            for index, path in enumerate(paths, prompt_index * count):
                write_file(f"samples/{identifier}_{index:06d}.png", path.read_bytes())


def parse_flags(doc: str | None, argv: list[str]) -> Namespace:
    parser = cli.Parser(doc)
    flag = parser.flag
    flag("--pipeline", "a Hub name or a diffusers directory", type=parse_path, required=True)
    flag("--weights", "an export-STEP directory (default: the pipeline's own weights)", type=parse_path)
    flag("--layout", "GenEval's, DPG-Bench's or T2I-CompBench's", choices=IMAGES_PER_PROMPT, required=True)
    flag("--prompts", "its .jsonl file, directory of .txt files, or list of prompts", type=parse_path, required=True)
    flag("--out", "a directory; the evaluator reads OUT/LAYOUT", type=parse_path, required=True)
    flag("--image-size", "a multiple of 16", type=make_number_parser(int, 16, 4096), default=1024)
    flag("--num-sampling-steps", "of the pipeline", type=make_number_parser(int, 1, MAX_FIXED_STEPS), default=50)
    flag("--cfg-scale", "the guidance scale (default: the pipeline's)", type=cli.parse_non_negative_float)
    flag("--global-seed", "seeds the noise", type=cli.parse_non_negative_int, default=0)
    flag("--per-proc-batch-size", "images in a batch on each rank", type=cli.parse_positive_int, default=2)
    args = parser.parse_args(argv)
    if args.image_size % 16:
        raise UserError(f"--image-size must be a multiple of 16, got {args.image_size}")
    if args.weights and not any(Path(args.weights, name).exists() for name in (LORA_FILE, "config.json")):
        raise UserError(f"--weights {args.weights} is not an export-STEP directory")
    return args


def sample_benchmark(doc: str | None, argv: list[str]) -> None:
    args = parse_flags(doc, argv)
    device = distributed.init_distributed()
    import_optional("transformers", "hosts")
    if not (prompts := PROMPT_READERS[args.layout](Path(args.prompts))):
        raise UserError(f"--prompts {args.prompts} has no prompts")
    texts = [text for text, _ in prompts for _ in range(IMAGES_PER_PROMPT[args.layout])]
    # The layout is copied from `image_directory`, whose protocol is what excludes other jobs.
    image_directory, layout_directory = Path(args.out, "images"), Path(args.out, args.layout)
    if distributed.run_on_rank_zero(lambda: any(layout_directory.glob("[!.]*")) and not read_protocol(image_directory)):
        raise UserError(f"{layout_directory} holds the images of another job: delete it, or choose another --out")
    base_model = distributed.run_on_rank_zero(lambda: open_base_model(args.pipeline))

    protocol = {key: vars(args)[key] for key in "layout image_size num_sampling_steps cfg_scale global_seed".split()}
    protocol |= {"pipeline": base_model.fingerprint, "weights": args.weights and hash_directories([Path(args.weights)])}
    protocol |= {"prompts": compute_digest(prompts), "num_samples": len(texts)}

    @cache
    def load_pipeline() -> Any:
        is_lora = args.weights and Path(args.weights, LORA_FILE).exists()
        pipeline = base_model.load_pipeline(device, None if is_lora else args.weights)
        if is_lora:
            import_optional("peft", "hosts")
            pipeline.load_lora_weights(args.weights, weight_name=LORA_FILE)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def generate_batch(indices: range) -> np.ndarray:
        pixels = load_pipeline()(
            [texts[index] for index in indices],
            negative_prompt=[base_model.empty_caption] * len(indices),  # without one, Qwen-Image disables guidance
            height=args.image_size,
            width=args.image_size,
            num_inference_steps=args.num_sampling_steps,
            generator=[torch.Generator().manual_seed(1_000_003 * args.global_seed + index) for index in indices],
            output_type="np",
            **({} if args.cfg_scale is None else {base_model.guidance_argument: args.cfg_scale}),
        ).images
        if not np.isfinite(pixels).all():
            raise UserError(f"the images are not finite: the weights in {args.weights or args.pipeline} have diverged")
        return (255 * pixels).round().astype(np.uint8)

    writer = SampleWriter(image_directory, protocol, (args.image_size, args.image_size, 3), np.uint8)
    writer.generate(generate_batch, args.per_proc_batch_size)
    distributed.run_on_rank_zero(lambda: write_layout(layout_directory, args.layout, prompts, image_directory))
    distributed.print_on_rank_zero(f"{layout_directory}: {len(texts)} images")
