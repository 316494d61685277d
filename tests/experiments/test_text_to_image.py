"""SD 3.5 and Qwen-Image: tiny pipelines of the real classes, including the text encoders and the VAEs."""

import json
import os
import re
import shutil
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, build_argv, run_expecting_error, run_on_two_ranks
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_hosts import COLOURS, build_qwen_pipeline, build_sd3_pipeline, write_captioned_images

import mixflow
from experiments.common.hub import WEIGHTS_FILE, map_weights
from experiments.text_to_image import checkpoints, data, main, pipelines, sampling
from support import checkpoint
from support.cli import UserError
from support.filesystem import compute_digest
from support.metrics import read_log
from support.model_spec import DataSpec
from support.sample_writer import get_image_path
from support.solvers import shift_time

CPU = torch.device("cpu")
TRAIN_LORA = "train --pipeline sd3 --lora-rank 2 --results-dir run --max-steps 1"
SAMPLE = (
    "sample --pipeline sd3 --layout compbench --prompts prompts.txt --image-size 16 --num-sampling-steps 1 "
    "--per-proc-batch-size 10 --out out"
)


@pytest.fixture(scope="module")
def save_pipeline(tmp_path_factory):
    @cache
    def save_once(name):
        torch.manual_seed(0)
        directory = tmp_path_factory.mktemp(name)
        {"sd3": build_sd3_pipeline, "qwen": build_qwen_pipeline}[name]().save_pretrained(directory)
        return directory

    return save_once


@pytest.fixture(params=["sd3", "qwen"])
def pipeline_directory(request, save_pipeline):
    return save_pipeline(request.param)


@pytest.fixture
def train_argv(save_pipeline):
    """One LoRA step on a copy of the SD 3.5 pipeline, which the test may modify."""
    shutil.copytree(save_pipeline("sd3"), "sd3")
    return build_argv(TRAIN_LORA, write_captioned_images())


@pytest.fixture
def loss_calls(monkeypatch):
    """The arguments of each call: net, x0, x1, t, m and the text inputs."""
    calls, compute_loss = [], mixflow.mixflow_loss
    monkeypatch.setattr(mixflow, "mixflow_loss", lambda *inputs: calls.append(inputs) or compute_loss(*inputs))
    return calls


def read_run(directory):
    return checkpoints.ShardedStore(Path(directory)).read(directory)


def write_files(contents_by_name):
    for name, text in contents_by_name.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def scale_weights(path, factor):
    """The file keeps its size and its mtime."""
    stat = os.stat(path)
    save_file({key: value * factor for key, value in load_file(path).items()}, path, {"format": "pt"})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_velocity_and_loss_match_the_stock_pipeline(pipeline_directory):
    base_model = pipelines.open_base_model(str(pipeline_directory))
    pipeline, states = base_model.load_pipeline(CPU), []
    prompts = ["red", "a deep blue"]

    def record_state(pipeline, index, timestep, tensors):
        x = tensors["latents"]
        states.append(x if x.ndim == 4 else pipeline._unpack_latents(x, 16, 32, 4)[:, :, 0])
        return tensors

    options = {"height": 16, "width": 32, "num_inference_steps": 3, "max_sequence_length": 24}
    pipeline(prompts, callback_on_step_end=record_state, **options, **{base_model.guidance_argument: 1})
    text = base_model.unpack_rows(torch.stack([base_model.embed_caption(pipeline, prompt, 24) for prompt in prompts]))
    _, sigma, next_sigma, _ = pipeline.scheduler.sigmas
    expected = (states[1] - states[0]) / (next_sigma - sigma)  # the second step's prediction of noise - data
    velocity = partial(base_model.predict_velocity, pipeline.transformer)
    torch.testing.assert_close(-velocity(states[0], (1 - sigma).expand(2), text), expected, atol=1e-4, rtol=0)

    # A pair of noise and data that the scheduler would interpolate to the same state
    unshifted_sigma = 2 / 3 if isinstance(base_model, pipelines.QwenImage) else (1 + pipeline.scheduler.sigma_min) / 2
    t = shift_time(torch.full((2,), 1 - unshifted_sigma), base_model.compute_time_shift(DataSpec([16, 32], [4, 8], 4)))
    torch.testing.assert_close(t, (1 - sigma).expand(2))
    x0 = torch.randn_like(expected)
    x1 = (states[0] - sigma * x0) / (1 - sigma)
    loss = mixflow.mixflow_loss(velocity, x0, x1, t, t, text)
    torch.testing.assert_close(loss, F.mse_loss(expected, x0 - x1), atol=1e-4, rtol=1e-4)


def test_qwen_gets_a_text_mask_only_if_a_caption_is_padded(save_pipeline):
    base_model = pipelines.open_base_model(str(save_pipeline("qwen")))
    rows = torch.ones(3, 6, 4)
    rows[:, -1] = torch.tensor([[2], [2], [3]])  # the token counts
    assert {key: value.shape for key, value in base_model.unpack_rows(rows[:2]).items()} == {
        "encoder_hidden_states": (2, 2, 4)
    }
    assert base_model.unpack_rows(rows[1:])["encoder_hidden_states_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


def test_exported_model_follows_its_captions_in_the_stock_pipeline(pipeline_directory):
    flags = "--lr 5e-3 --warmup-steps 10 --lora-rank 0 --gamma 0 --t-law uniform --max-steps 120 --results-dir control"
    main(build_argv("train --pipeline", pipeline_directory, write_captioned_images(), flags))
    main(build_argv("train --init-from control --max-steps 20 --results-dir mixed"))
    assert read_run("mixed").config["gamma"] == 0.8
    write_files({"prompts.txt": "red\nblue\n"})
    flags = "--num-sampling-steps 6 --cfg-scale 2 --weights mixed/export-0000020"
    main(build_argv(SAMPLE, flags, "--pipeline", pipeline_directory))
    for name, colour in COLOURS.items():
        means = [np.mean(Image.open(path), (0, 1)) for path in Path("out/compbench/samples").glob(f"{name}_*.png")]
        assert len(means) == 10 and np.abs(np.array(means) - colour).mean() < 40


def test_sharded_runs_resume_and_export_on_two_ranks(save_pipeline):
    common_flags = build_argv(write_captioned_images(), "--lr 0.01 --keep-last 1 --ckpt-every 1")

    def make_job(model, results_directory, flags):
        argv = build_argv("train --pipeline", save_pipeline(model), *common_flags, "--results-dir", results_directory)
        return "experiments.text_to_image", argv + flags.split()

    write_files({"prompts.jsonl": '{"prompt": "red", "tag": "colors"}\n'})
    sample_flags = "--layout geneval --prompts prompts.jsonl --weights lora/export-0000002"
    run_on_two_ranks(
        make_job("sd3", "uninterrupted", "--lora-rank 0 --fsdp --max-steps 2"),
        make_job("sd3", "resumed", "--lora-rank 0 --fsdp --max-steps 1"),
        make_job("sd3", "resumed", "--max-steps 2"),
        make_job("qwen", "lora", "--lora-rank 2 --precision bf16 --max-steps 1"),
        make_job("qwen", "lora", "--fsdp --max-steps 2"),
        ("experiments.text_to_image", build_argv(SAMPLE, sample_flags, "--pipeline", save_pipeline("qwen"))),
    )
    assert len(list(Path("out/geneval/00000/samples").iterdir())) == 4
    actual, expected = (map_weights(Path(name, "export-0000002")) for name in ("resumed", "uninterrupted"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    (step_directory,) = Path("resumed/checkpoints").iterdir()
    shards = [checkpoint.load_tensors(path)["model"] for path in step_directory.iterdir()]
    shard_sizes = [sum(value.numel() for value in shard.values()) for shard in shards]
    assert len(shard_sizes) == 2 and max(shard_sizes) < 0.51 * sum(shard_sizes)

    # One rank resumes from two, and computes the same third step as a run that only ever had one.
    main(make_job("sd3", "resumed", "--max-steps 3")[1])
    main(make_job("sd3", "single", "--lora-rank 0 --max-steps 3")[1])
    assert read_log(Path("resumed"))[-1]["loss"] == pytest.approx(read_log(Path("single"))[-1]["loss"], rel=1e-3)

    pipeline = pipelines.open_base_model(str(save_pipeline("qwen"))).load_pipeline(CPU)
    pipeline.load_lora_weights("lora/export-0000002")
    loaded = {name.replace("default_0", "default"): p for name, p in pipeline.transformer.named_parameters()}
    saved = read_run("lora").model
    assert all(torch.equal(loaded[name], value) for name, value in saved.items())
    assert any(value.any() for name, value in saved.items() if "lora_B" in name)


def test_default_time_distribution_and_caption_dropout(train_argv, loss_calls, monkeypatch):
    settings, sample_times = [], mixflow.sample_times
    monkeypatch.setattr(mixflow, "sample_times", lambda *a: settings.append((a[1], a[2], a[5])) or sample_times(*a))
    shutil.copytree("in", "validation")
    assert "holds training data" in run_expecting_error(main, *train_argv, "--val-path validation")
    Image.new("RGB", (16, 16), "red").save("validation/red.png")
    main(build_argv(*train_argv, "--gamma 0 --label-dropout 0 --val-path validation"))
    main(build_argv(*train_argv, "--results-dir other --time-shift 2 --label-dropout 1 --image-size 16 32"))
    assert settings == [(0, "logit-normal", 3), (0.8, "beta", 2)]
    assert loss_calls[0][4].equal(loss_calls[0][3]) and (loss_calls[-1][4] < loss_calls[-1][3]).all()  # m and t
    assert loss_calls[-1][2].shape == (16, 4, 4, 8)
    training, validation, dropped = (call[5]["encoder_hidden_states"].unique(dim=0) for call in loss_calls)
    assert len(training) == 2 and training.equal(validation) and len(torch.cat([training, dropped]).unique(dim=0)) == 3
    assert read_log(Path("run"))[-1]["val_loss"] > 0


def test_flags_come_from_the_resumed_run_or_the_parent(train_argv):
    main(build_argv(*train_argv, "--flip --time-shift 2"))
    main(build_argv("train --results-dir run --max-steps 2"))
    main(build_argv("train --init-from run --data-path in --results-dir child --max-steps 1"))
    keys = "lora_rank", "text_tokens", "flip", "time_shift"
    assert [read_run("run").config[key] for key in keys] == [2, 24, True, 2]
    assert [read_run("child").config[key] for key in keys] == [2, 24, True, 3]
    assert "--lora-rank must be" in run_expecting_error(main, "train --init-from run --lora-rank 4")
    assert "requires --pipeline and --data-path" in run_expecting_error(main, "train --pipeline sd3")
    write_files({"in/red.txt": "crimson"})
    assert "--data-path has other data" in run_expecting_error(main, "train --results-dir run")


def test_pipeline_is_identified_by_its_content(train_argv):
    main(train_argv)
    Path("sd3").rename("moved")
    main(build_argv("train --results-dir run --max-steps 2 --pipeline moved"))
    assert read_run("run").step == 2 and len(list(Path("cache").glob("*-text-*"))) == 1
    scale_weights("moved/text_encoder/model.safetensors", 2)
    for flags in "--results-dir run", "--init-from run":
        assert "differs from the checkpoint's" in run_expecting_error(main, "train", flags)
    main(build_argv(*train_argv, "--pipeline moved --results-dir other"))
    assert len(list(Path("cache").glob("*-text-*"))) == 2


def test_sharded_base_model_exports_without_local_paths(train_argv, tmp_path, monkeypatch):
    import diffusers

    transformer = diffusers.AutoModel.from_pretrained(str(tmp_path / "sd3/transformer"))
    Path("sd3/transformer").rename("unsharded")
    transformer.save_pretrained("sd3/transformer", max_shard_size="100KB")
    assert str(tmp_path) in Path("sd3/transformer/config.json").read_text()
    main([*train_argv, "--lora-rank", "0"])
    exported = diffusers.AutoModel.from_pretrained("run/export-0000001").state_dict()
    torch.testing.assert_close(exported, transformer.state_dict() | dict(read_run("run").model), rtol=0, atol=0)
    assert len(list(Path("run/export-0000001").glob("*.safetensors"))) > 1

    monkeypatch.setenv("HOME", str(tmp_path))
    write_files({"prompts.txt": "red"})
    main(build_argv(SAMPLE, "--pipeline=~/sd3 --weights=~/run/export-0000001 --prompts=~/prompts.txt --out=~/out"))
    for path in [*Path("run/export-0000001").iterdir(), Path("out/images/protocol.json")]:
        assert str(tmp_path).encode() not in path.read_bytes()


def test_non_finite_weights_are_not_trained_exported_or_sampled(train_argv):
    main(train_argv)
    path = Path("run/checkpoints/0000001/0-of-1.pt")
    contents = torch.load(path)
    next(iter(contents["model"].values())).fill_(torch.nan)
    torch.save(contents, path)
    shutil.rmtree("run/export-0000001")
    assert "not finite" in run_expecting_error(main, train_argv)
    path.write_bytes(path.read_bytes()[:-100])
    assert "corrupt" in run_expecting_error(main, train_argv)

    scale_weights(Path("sd3/transformer", WEIGHTS_FILE), torch.nan)
    assert "not finite" in run_expecting_error(main, *train_argv, "--results-dir other")
    write_files({"prompts.txt": "red"})
    assert "not finite" in run_expecting_error(main, SAMPLE)
    assert not [*Path().glob("*/export-*"), *Path("out").rglob("*.png")]


def test_restarted_run_backs_up_exports_and_deletes_incomplete_steps(train_argv):
    main(train_argv)
    earlier = load_file(Path("run/export-0000001", sampling.LORA_FILE))
    shutil.rmtree("run/checkpoints")
    write_files({"run/checkpoints/0000009/0-of-2.pt": "the other rank was killed"})
    main([*train_argv, "--global-seed", "1"])
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["0000001"]
    current = load_file(Path("run/export-0000001", sampling.LORA_FILE))
    assert not any(value.equal(earlier[key]) for key, value in current.items() if "lora_A" in key)
    (backup_path,) = Path("run").glob(f"earlier-*-export-0000001/{sampling.LORA_FILE}")
    torch.testing.assert_close(load_file(backup_path), earlier)


def test_output_directory_holds_one_job(train_argv):
    write_files({"prompts.txt": "red", "other.txt": "blue"})
    main(build_argv(SAMPLE))
    Path("sd3").rename("moved")
    Path("out/images/000003.png").unlink()
    main(build_argv(SAMPLE, "--pipeline moved"))
    assert Path("out/images/000003.png").exists()
    assert "another prompts" in run_expecting_error(main, SAMPLE, "--pipeline moved --prompts other.txt")
    scale_weights(Path("moved/transformer", WEIGHTS_FILE), 2)
    assert "another pipeline" in run_expecting_error(main, SAMPLE, "--pipeline moved")
    shutil.rmtree("out/images")
    assert "out/compbench holds the images of another job" in run_expecting_error(main, SAMPLE, "--prompts other.txt")
    assert {path.name.split("_")[0] for path in Path("out/compbench/samples").iterdir()} == {"red"}


def test_format_1_shards_resume(save_pipeline):
    """The checkpoint was written at commit ec88ac1, on two ranks."""
    shutil.copytree(save_pipeline("sd3"), "sd3")
    shutil.copytree(ROOT / "tests/data/format-1/lora", "lora")
    write_files({"in/a.txt": "red"})
    Image.new("RGB", (16, 16), "red").save("in/a.bmp")
    before = read_run("lora")
    main(build_argv("train --results-dir lora --max-steps 3"))
    after = read_run("lora")
    assert (after.config["t_law"], after.config["time_shift"]) == ("beta", 3)
    assert {int(state["step"]) for state in after.opt["state"].values()} == {3}
    torch.testing.assert_close(dict(after.model), dict(before.model), atol=2e-4, rtol=0)


def test_text_cache_with_the_released_key_is_reused(train_argv, monkeypatch):
    main(train_argv)
    mtimes = [(str(path), path.stat().st_mtime_ns) for path in sorted(Path("sd3").resolve().glob("t[eo]*/*"))]
    (directory,) = Path("cache").glob("*-text-*")
    directory.rename(f"cache/in-text-{compute_digest(['blue', 'red', ''], mtimes, 24)}")
    monkeypatch.delattr(pipelines.SD3, "load_pipeline")
    main([*train_argv, "--max-steps", "2"])
    assert read_run("run").step == 2 and not directory.exists()


@pytest.mark.parametrize(
    "files",
    [
        {"in/metadata.csv": 'file_name,text\nsub/a.v1.png,"one, é"\n'},
        {"in/sub/Metadata.CSV": "\ufeffFile_Name;Caption\r\n;\r\n./a.v1;one, é\r\n"},
        {"in/metadata.csv": "file_name,label\nsub/a.v1.png,3\n", "in/sub/a.v1.Txt": "\ufeffone, é\r\n"},
        {"in/metadata.jsonl": '{"file_name": "sub\\\\a.v1.png", "text": " one, é"}', "in/sub/a.v1.png.txt": "one, é"},
    ],
)
def test_caption_is_read_from_each_location(files):
    Path("in/sub").mkdir(parents=True)
    write_files(files)
    assert data.read_captions([Path("in/sub/a.v1.png")], Path("in")) == ["one, é"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"in/metadata.jsonl": '{"file_name": "a.png", "text": "x"}', "in/a.txt": "y"}, r"jsonl, row 1.*in/a\.txt"),
        ({"in/metadata.csv": "file_name,text\na.png,x\na.png,y"}, "csv, row 1.*csv, row 2"),
        ({"in/metadata.csv": "file_name,text\na.png,one, two"}, "metadata.csv.*more cells"),
        ({"in/metadata.jsonl": '{"file_name": "a.png", "text": "x\\ud83d"}'}, "jsonl, row 1.*unpaired surrogate"),
        ({"in/metadata.jsonl": '{"file_name": "a.png", "text": "x"}\n{oops'}, "jsonl, line 2"),
        ({"in/a.txt": "r\0e\0d\0"}, "a.txt is not UTF-8"),
        ({"in/a.txt": "\n"}, "no caption for in/a.png"),
    ],
)
def test_invalid_captions_are_rejected_before_caching(files, message, save_pipeline):
    write_files(files)
    Image.new("RGB", (16, 16)).save("in/a.png")
    assert re.search(message, run_expecting_error(main, "train --data-path in --pipeline", save_pipeline("sd3")))
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("layout", "files", "message"),
    [
        ("dpg", {"p/1.txt": "a", "p/2.txt": " \n"}, "2.txt: the text is empty"),
        ("dpg", {"p/1.txt": "a", "p/1.TXT": "b"}, "would both be written"),
        ("dpg", {"p": "a"}, "takes a directory"),
        ("geneval", {"p": '{"prompt": "a"}\n{"prompt": " "}'}, "p, prompt 2: the text is empty"),
        ("geneval", {"p": "prompt\na"}, "p, line 1"),
        ("compbench", {"p": '{"prompt": "a"}'}, "p is a table or JSON"),
        ("compbench", {"p": '["a", "b"]'}, "p is a table or JSON"),
        ("compbench", {"p": "id;Prompt\n1;a"}, "p is a table or JSON"),
        ("compbench", {"p.jsonl": '"a cat"\n"a dog"'}, "p.jsonl is a table or JSON"),
        ("compbench", {"p": "é" * 116}, "exceeds 230 bytes"),
        ("compbench", {"p": "\n"}, "p has no prompts"),
    ],
)
def test_invalid_prompts_are_rejected(layout, files, message):
    write_files(files)
    prompts_path = Path(next(iter(files))).parts[0]
    assert message in run_expecting_error(main, SAMPLE, "--layout", layout, "--prompts", prompts_path)


def test_benchmark_layouts():
    for index in range(10):
        Image.new("RGB", (2, 2), (index,) * 3).save(get_image_path(Path(), index))
    write_files({"p/1.txt": "a", "p/2.TXT": "b\r\n", "p/._1.txt": "\0", "p.txt": "../a red_cat\r\n\r\n"})
    write_files({"p.jsonl": '{"prompt": "a cat", "include": [1]}'})
    for layout, name in ("dpg", "p"), ("geneval", "p.jsonl"), ("compbench", "p.txt"):
        sampling.write_layout(Path(layout), layout, sampling.PROMPT_READERS[layout](Path(name)), Path())
    assert np.asarray(Image.open("dpg/2.png"))[::2, ::2, 0].tolist() == [[4, 5], [6, 7]]
    assert json.loads(Path("geneval/00000/metadata.jsonl").read_text())["include"] == [1]
    assert Path("geneval/00000/samples/0003.png").read_bytes() == Path("000003.png").read_bytes()
    assert Path("compbench/samples/.. a red cat_000009.png").read_bytes() == Path("000009.png").read_bytes()


def test_unusable_pipeline_and_missing_library_are_reported(monkeypatch):
    import diffusers

    def reject_download(*_, **__):
        raise OSError("401 Client Error. Cannot access gated repo")

    monkeypatch.setattr(diffusers.DiffusionPipeline, "download", reject_download)
    flags = "train --data-path in --pipeline"
    assert "in is not a directory" in run_expecting_error(main, flags, "model")
    Path("in").mkdir()
    assert "accept its licence" in run_expecting_error(main, flags, "stabilityai/stable-diffusion-3.5-medium")
    for content, message in ("[]", "not a JSON object"), ('{"_class_name": "FluxPipeline"}', "is a FluxPipeline"):
        write_files({"model/model_index.json": content})
        with pytest.raises(UserError, match=message):
            pipelines.open_base_model("model")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert ".[hosts]" in run_expecting_error(main, flags, "model")
