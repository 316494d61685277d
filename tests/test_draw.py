"""sample.py from Python: load_model, draw, build_velocity_field, encode_images and decode_images."""

import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, build_argv, load_checkpoint, make_photo, make_seeded_weights, run_expecting_error, train
from PIL import Image

import biflow
import mixflow
import sample
from models import MODELS
from support.cli import UserError, import_file
from support.data.vae import convert_to_uint8

EULER = {"sampling_method": "euler", "num_sampling_steps": 3}
EULER_FLAGS = "--sampling-method euler --num-sampling-steps 3"


def load_seeded_model(path):
    """A short run's output is nearly zero and independent of the condition. With seeded weights it is neither."""
    net = sample.load_model(path)
    net.load_state_dict(make_seeded_weights(net.state_dict()))
    return net


def assert_same_weights(net, expected_weights):
    torch.testing.assert_close(net.state_dict(), expected_weights, rtol=0, atol=0)


@pytest.fixture
def net(run):
    return sample.load_model(run)


@pytest.fixture(scope="module")
def latent_run(data, tiny_vae, tmp_path_factory):
    directory = tmp_path_factory.mktemp("latent")
    train(biflow, data, directory / "run", "--max-steps 1 --vae", tiny_vae, "--cache-dir", directory / "cache")
    return directory / "run"


# ---------------------------------------------------------------------------------------------------------------------
# load_model


def test_load_model_accepts_compiled_keys_and_names_the_weights_file_of_an_accelerate_directory():
    weights = make_seeded_weights(MODELS["SiT-T/2"](4, 4, 3, modes=False).state_dict())
    compiled_weights = {re.sub(r"^(blocks\.\d+)", r"\1._orig_mod", key): value for key, value in weights.items()}
    Path("state").mkdir()
    safetensors.torch.save_file(compiled_weights, "state/model.safetensors")
    torch.save({}, "state/optimizer.bin")
    with pytest.raises(UserError, match="state/model.safetensors"):
        sample.load_model("state")
    assert compiled_weights.keys() != weights.keys()
    assert_same_weights(sample.load_model("state/model.safetensors"), weights)


# ---------------------------------------------------------------------------------------------------------------------
# draw


@pytest.mark.parametrize(
    "options",
    [{}, {"sampling_method": "sde", "num_sampling_steps": 3, "precision": "bf16"}],
    ids=["dopri5", "sde-bf16"],
)
def test_draw_returns_the_commands_images(run, net, options):
    flags = [f"--{key.replace('_', '-')} {value}" for key, value in options.items()]
    sample.main(
        build_argv("--ckpt", run, "--classes 2 0 1 --num-samples 3 --cfg-scale 4 --global-seed 5 --out s.npz", *flags)
    )
    images = sample.draw(net, classes=[2, 0, 1], cfg_scale=4, seed=5, **options)
    assert isinstance(images[0], Image.Image) and np.array_equal(images, np.load("s.npz")["arr_0"])


def test_output_types_from_given_noise(run):
    net, noise = load_seeded_model(run), torch.randn(3, 3, 8, 8)
    options = {"noise": noise, "sampling_method": "euler", "num_sampling_steps": 1, "flow": "v", "batch_size": 2}
    expected = noise + net(noise, torch.zeros(3), torch.tensor([1, 2, 1])).detach()
    assert expected.abs().max() > 1
    torch.testing.assert_close(sample.draw(net, [1, 2], output_type="latent", **options), expected)
    torch.testing.assert_close(sample.draw(net, [1, 2], output_type="pt", **options), (expected + 1) / 2)  # unclipped
    assert np.abs(np.array(sample.draw(net, [1, 2], **options), int) - convert_to_uint8(expected)).max() <= 1


def test_the_commands_batch_size_option_equals_batch_size(net):
    batch_sizes = []
    net.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    sample.draw(net, [0, 1, 2], per_proc_batch_size=2, sampling_method="euler", num_sampling_steps=1)
    assert batch_sizes == [2, 1]


def test_classes_are_indices_or_names(run):
    contents = load_checkpoint(run)
    contents["config"]["classes"] = ["cat", "dog", "0"]
    torch.save(contents, "named.pt")
    net = load_seeded_model("named.pt")
    expected = sample.draw(net, [1, 2, 0], **EULER)
    for classes in ["dog", "0", 0], torch.tensor([1, 2, 0]), np.array(["dog", "0", "cat"]):
        assert sample.draw(net, classes, **EULER) == expected
    assert sample.draw(net, "dog", **EULER) == expected[:1] != sample.draw(net, "cat", **EULER)
    assert len(sample.draw(net, **EULER)) == 16


@pytest.mark.parametrize(
    "options, expected_message",
    [
        ({"classes": [3]}, "from 0 to 2"),
        ({"classes": [0.5]}, "integers"),
        ({"classes": []}, "got 0"),
        ({"classes": ["cat"]}, "cat"),
        ({"conditions": np.zeros((2, 3))}, "conditioned by --classes"),
        ({"noise": torch.zeros(1, 3, 4, 4)}, r"\(1, 3, 8, 8\)"),
        ({"num_samples": 10**12}, "number of samples"),
        ({"num_samples": 2.5}, "2.5"),
        ({"batch_size": 10**6}, "batch-size"),
        ({"seed": -1}, "seed"),
        ({"output_type": "np"}, "output_type"),
        ({"cfg_scale": 2, "cfg_interval": (300, 1000)}, r"in \[0, 1\], got 300"),
        ({"cfg_scale": 2, "cfg_interval": (0.8, 0.2)}, "earlier"),
        ({"cfg_scale": float("nan")}, "cfg-scale"),
        ({"num_sampling_steps": 0}, "num-sampling-steps"),
        ({"sampling_method": "adam"}, "nearest valid name is adams"),
        ({"precision": "bfloat16"}, "nearest valid name is bf16"),
        ({"flow": "z"}, "flow"),
        ({"steps": 10}, "nearest valid name is num_sampling_steps"),
        ({"guidance_scale": 2}, "nearest valid name is cfg_scale"),
        ({"lead": 0.3}, "unknown option lead"),
    ],
)
def test_draw_raises_user_error_for_invalid_arguments(net, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        sample.draw(net, **options)


def test_draw_accepts_a_bf16_network(run, net):
    expected = np.array(sample.draw(net, [0, 1], **EULER), int)
    assert np.abs(np.array(sample.draw(sample.load_model(run).bfloat16(), [0, 1], **EULER)) - expected).max() <= 3


@pytest.mark.parametrize("method, expected", [("dopri5", "fp32"), ("adams", "bf16"), ("sde", "bf16")])
def test_only_fixed_step_solvers_default_to_a_cpus_bf16(net, monkeypatch, method, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    options = sample.add_options(sample.Parser(None)).parse_keywords({"sampling_method": method})
    assert sample.Pipeline(net, options).precision == expected


# ---------------------------------------------------------------------------------------------------------------------
# Side effects


def test_importing_the_scripts_changes_no_global_state():
    program = """
import logging, os, signal, sys, warnings
import filelock, numpy, safetensors.torch, torch, tqdm.auto
from PIL import Image, ImageFile, PngImagePlugin

def get_global_state():
    pillow = [(k, v) for m in (Image, ImageFile, PngImagePlugin) for k, v in vars(m).items() if isinstance(v, int)]
    return {
        "pillow": pillow,
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "path": list(sys.path),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "tf32": (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32),
        "torch": (torch.backends.cudnn.benchmark, torch.get_num_threads(), torch.is_grad_enabled()),
        "random": torch.get_rng_state().tolist(),
    }

before = get_global_state()
import eval_fid, sample  # and so biflow, mixflow, models and support
print([key for key, value in get_global_state().items() if value != before[key]])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "[]\n"


@pytest.mark.parametrize("name", ["checkpoints/0000012.pt", "ema.safetensors"])
def test_a_loaded_network_owns_its_weights(run, name):
    path = Path(shutil.copy(run / name, "."))
    net = sample.load_model(path)
    with open(path, "r+b") as file:  # in place, which a memory map would show
        file.write(bytes(path.stat().st_size))
    assert_same_weights(net, load_checkpoint(run)["ema"])
    torch.save(sample.sit_state_dict(net), path)
    assert torch.equal(torch.load(path.rename("sit.pt"))["pos_embed"], net.pos_embed)


def test_concurrent_draws_change_neither_the_network_nor_torchs_flags(run):
    torch.backends.cuda.matmul.allow_tf32 = False  # torch's default, which a script's main() changes
    net = load_seeded_model(run).train()
    weights = {key: value.clone() for key, value in net.state_dict().items()}
    precisions = ["bf16", "fp32"]
    barrier, observed_states = threading.Barrier(2, timeout=60), []

    def draw_latents(precision):
        return sample.draw(net, [0, 1], precision=precision, output_type="latent", **EULER)

    def get_state():
        parameters = [(parameter.dtype, parameter.requires_grad) for parameter in net.parameters()]
        modules = [(module.training, len(module._forward_hooks)) for module in net.modules()]
        return parameters, modules, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    def observe_state(*_):
        barrier.wait()  # both threads are inside a forward pass
        observed_states.append(get_state())

    expected = [draw_latents(precision) for precision in precisions]
    net.register_forward_pre_hook(observe_state)
    initial_state = get_state()
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(draw_latents, precisions)), expected, rtol=0, atol=0)
    assert not torch.equal(*expected)
    assert [*observed_states, get_state()] == [initial_state] * 7
    assert_same_weights(net, weights)


def test_loading_and_drawing_leave_the_random_state_unchanged(latent_run):
    sample.get_vae.cache_clear()
    state = torch.get_rng_state()
    sample.draw(sample.load_model(latent_run), [0], sampling_method="sde", num_sampling_steps=2)
    assert torch.equal(torch.get_rng_state(), state)


def test_draw_uses_and_preserves_a_forward_that_the_caller_replaced(run):
    net = load_seeded_model(run)
    original_images = sample.draw(net, [0], **EULER)
    net.blocks[0].forward = skip_block = lambda h, *_: h
    assert sample.draw(net, [0], **EULER) != original_images and net.blocks[0].forward is skip_block


# ---------------------------------------------------------------------------------------------------------------------
# build_velocity_field


@pytest.mark.parametrize(
    "method, flags", [(biflow, ""), (biflow, "--w-v 0 --w-c 0"), (mixflow, "--path-type GVP")], ids=["mix", "x", "lead"]
)
def test_integrating_the_velocity_field_gives_the_samples_of_draw(data, method, flags):
    train(method, data, "run", "--max-steps 1", flags)
    net, noise = load_seeded_model("run"), torch.randn(2, 3, 8, 8)
    net.flags |= {"lead": 0.3, "grain": 0.1}  # BiFlow ignores these
    options = {"cfg_scale": 2, "cfg_interval": (0.2, 0.9)}
    field = sample.build_velocity_field(net, [2, 0], **options)
    for solver in "adams", "heun":
        expected = sample.draw(
            net, [2, 0], noise=noise, output_type="latent", sampling_method=solver, num_sampling_steps=5, **options
        )
        assert torch.equal(sample.solve_ode(field, noise, solver, 5), expected)
    if net.spec.flows == ["x"]:
        with pytest.raises(UserError, match="build_velocity_field"):
            sample.guided(net, torch.tensor([2, 0]))
        with pytest.raises(UserError, match="did not learn --flow v"):
            sample.draw(net, flow="v")


def test_the_velocity_field_is_differentiable_in_x_and_accepts_a_tensor_time(run):
    net, x = load_seeded_model(run), torch.randn(3, 3, 8, 8, requires_grad=True)
    actual = sample.build_velocity_field(net, [2, 0], flow="v")(torch.tensor(0.25), x)
    expected = net(x, torch.full((3,), 0.25), torch.tensor([2, 0, 2]))
    torch.testing.assert_close(*((v, torch.autograd.grad(v.square().sum(), x)) for v in (actual, expected)))


# ---------------------------------------------------------------------------------------------------------------------
# Images and VAEs


def test_encode_images_crops_as_training_does_and_decode_images_inverts_it(net):
    photo = make_photo(0, 8)
    wide_image = Image.fromarray(np.pad(photo, ((0, 0), (4, 4), (0, 0))))
    x = sample.encode_images(net, [Image.fromarray(photo).convert("RGBA"), wide_image])
    torch.testing.assert_close(x, (torch.tensor(photo).permute(2, 0, 1) / 127.5 - 1).expand(2, -1, -1, -1))
    assert np.array_equal(sample.decode_images(net, x), [photo, photo])
    assert sample.encode_images(net, [Image.new("L", (50, 30))]).shape == (1, 3, 8, 8)


@torch.no_grad()
def test_latents_match_diffusers(latent_run, tiny_vae):
    from diffusers import AutoencoderKL

    net, vae, photo = sample.load_model(latent_run), AutoencoderKL.from_pretrained(tiny_vae), make_photo(0, 8)
    posterior = vae.encode(torch.tensor(photo).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist
    torch.testing.assert_close(sample.encode_images(net, [Image.fromarray(photo)]), (posterior.mean - 0.1) * 0.7)

    latents = sample.draw(net, [0, 1], output_type="latent", **EULER)
    expected = (vae.decode(latents / 0.7 + 0.1).sample + 1) / 2
    torch.testing.assert_close(sample.draw(net, [0, 1], output_type="pt", **EULER), expected)
    assert sample.decode_images(net, latents) == sample.draw(net, [0, 1], **EULER)


@pytest.mark.parametrize("config", [{"scaling_factor": 0.18215}, {"shift_factor": None}, None])
def test_a_vae_of_another_latent_space_is_rejected(latent_run, tiny_vae, config):
    vae = "none"
    if config:
        vae = shutil.copytree(tiny_vae, "other")
        Path("other/config.json").write_text(json.dumps(json.loads((tiny_vae / "config.json").read_text()) | config))
    assert "--vae" in run_expecting_error(sample.main, "--ckpt", latent_run, "--vae", vae)
    with pytest.raises(UserError, match="--vae"):
        sample.draw(sample.load_model(latent_run), vae=vae, **EULER)


def test_another_decoder_for_the_same_latent_space_is_accepted_but_does_not_resume_a_job(latent_run, tiny_vae):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(tiny_vae)
    vae.decoder.conv_out.bias.data += 0.5
    vae.save_pretrained("brighter")
    net = sample.load_model(latent_run)
    original, brighter = (sample.draw(net, [0], vae=name, output_type="pt", **EULER) for name in (None, "brighter"))
    torch.testing.assert_close(brighter, original + 0.25)

    argv = build_argv("--ckpt", latent_run, EULER_FLAGS, "--num-samples 1 --out samples.npz")
    sample.main(argv)
    assert "another vae" in run_expecting_error(sample.main, [*argv, "--vae", "brighter"])


@pytest.mark.parametrize("force_upcast", [False, True])
def test_a_vae_with_force_upcast_does_not_decode_in_fp16(latent_run, tiny_vae, force_upcast):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(tiny_vae, force_upcast=force_upcast)
    vae.decoder.conv_in.weight.data *= 1e6  # overflows in fp16; the group norm after it restores the scale
    vae.save_pretrained("overflowing")
    with nullcontext() if force_upcast else pytest.raises(UserError, match="not finite"):
        samples = sample.draw(
            sample.load_model(latent_run), [0], vae="overflowing", precision="fp16", output_type="pt", **EULER
        )
        assert samples.isfinite().all()


def test_a_shared_model_needs_a_copy_of_its_local_vae(latent_run, tiny_vae):
    net = sample.load_model(latent_run / "ema.safetensors")
    with pytest.raises(UserError, match="--vae"):
        sample.draw(net, [0], **EULER)
    assert sample.draw(net, [0], vae=tiny_vae, **EULER) == sample.draw(sample.load_model(latent_run), [0], **EULER)


# ---------------------------------------------------------------------------------------------------------------------
# Continuous conditions and other methods


def test_conditions_give_float_arrays_in_the_datas_units():
    rng = np.random.default_rng(0)
    rows, conditions = (rng.normal(1000, 10, (32, size)).astype(np.float32) for size in (5, 2))
    np.savez("data.npz", rows, conditions)
    np.save("conditions.npy", conditions[:3])
    biflow.main(build_argv("--data-path data.npz --model MLP --results-dir run --max-steps 2 --global-batch-size 8"))
    sample.main(build_argv("--ckpt run --conditions conditions.npy --cfg-scale 2", EULER_FLAGS))
    net, output = sample.load_model("run"), np.load("sample.npz")
    assert output["arr_0"].dtype == np.float32 and np.array_equal(output["arr_1"], conditions[:3])
    assert np.array_equal(sample.draw(net, conditions=conditions[:3], cfg_scale=2, **EULER), output["arr_0"])
    assert not json.loads(str(output["protocol"])).keys() & {"label_order", "truncate_pixels"}  # they have no effect
    latents = sample.draw(net, conditions=torch.tensor(conditions[:3]), cfg_scale=2, output_type="latent", **EULER)
    assert output["arr_0"] == pytest.approx(latents.numpy() * rows.std(0) + rows.mean(0), abs=1e-2)

    for invalid_conditions in None, conditions[:, :1], conditions * np.nan:
        with pytest.raises(UserError, match="--conditions"):
            sample.draw(net, conditions=invalid_conditions)
    assert ".npz" in run_expecting_error(sample.main, "--ckpt run --conditions conditions.npy --out grid.png")


def test_a_method_files_drift_is_sampled_with_guidance_and_is_required(data, monkeypatch):
    drift = "def compute_drift(net, x, t, y):\n    return (y.view(-1, 1, 1, 1) / 8).expand_as(x)\n\n\n"
    source = (ROOT / "biflow.py").read_text().replace("@handle_cli_errors", drift + "@handle_cli_errors")
    Path("constant_flow.py").write_text(source)
    monkeypatch.setattr(sys, "path", list(sys.path))  # import_file appends to it
    method = import_file("constant_flow.py")
    train(method, data, "run", "--max-steps 1")
    net, noise = sample.load_model("run"), torch.randn(2, 3, 8, 8)
    expected = noise + torch.tensor([3 + 2 * (0 - 3), 3 + 2 * (2 - 3)]).view(-1, 1, 1, 1) / 8  # the null label is 3
    for options in {}, EULER, {"sampling_method": "adams", "num_sampling_steps": 3}:
        actual = sample.draw(net, [0, 2], noise=noise, method=method, cfg_scale=2, output_type="latent", **options)
        torch.testing.assert_close(actual, expected)

    sample.main(build_argv("--ckpt run --method constant_flow.py --classes 0 2 --num-samples 2 --out s.npz"))
    assert np.array_equal(sample.draw(net, [0, 2], method=method), np.load("s.npz")["arr_0"])
    assert "--method constant_flow.py" in run_expecting_error(sample.main, "--ckpt run")
    with pytest.raises(UserError, match="method=constant_flow"):
        sample.draw(net)


def test_draw_accepts_numpy_and_torch_values(run):
    net = sample.load_model(run)
    noise = torch.randn(1, 3, 8, 8)
    expected = sample.draw(net, [1], noise=noise, output_type="latent")
    for classes in np.int64(1), torch.tensor(1), list(torch.tensor([1])):
        assert torch.equal(sample.draw(net, classes, noise=noise.numpy(), output_type="latent"), expected)


def test_another_trainers_sampler_is_rejected(run):
    with pytest.raises(UserError, match="does not apply"):
        sample.draw(sample.load_model(run), method=mixflow)


def test_encode_images_applies_the_exif_orientation(run):
    net = sample.load_model(run)
    upright = Image.fromarray(make_photo(0, 8))
    rotated = upright.transpose(Image.Transpose.ROTATE_180)
    rotated.getexif()[0x0112] = 3
    assert torch.equal(sample.encode_images(net, [rotated]), sample.encode_images(net, [upright]))
