"""The docs' links resolve, their commands parse, and their examples run and give the results that they describe."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from documented_commands import list_commands
from gaussian_network import CLASS_MEANS, DEVIATION, SHAPE, build_gaussian_network, compute_path_deviation
from helpers import ROOT, build_argv, load_checkpoint, make_photo, train
from PIL import Image
from scipy import stats

import biflow
import mixflow
import sample
from models import MODELS
from support.data.vae import convert_to_uint8

PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def find_snippet(page, text):
    """Return the first Python snippet that contains `text`."""
    return next(snippet for snippet in read_code_blocks(page) if text in snippet)


def read_paste_block(method):
    return re.search(r"# --- paste from here ---\n(.*)# --- to here ---", (ROOT / f"{method}.py").read_text(), re.S)[1]


def build_user_namespace(**variables):
    """Return the globals of a user's program that has pasted both blocks."""
    exec(read_paste_block("biflow") + read_paste_block("mixflow"), variables)
    return variables


def test_every_python_snippet_has_a_test_in_this_file():
    counts = {page: len(read_code_blocks(page)) for page in PAGES if read_code_blocks(page)}
    assert counts == {"README.md": 3, "docs/pasting.md": 5, "docs/sampling.md": 8}


def test_each_line_that_the_methods_page_quotes_is_in_its_file():
    quotations = re.findall(r"\| `(\S+\.py)` \| `(.+)` \|", (ROOT / "docs/methods.md").read_text())
    assert len(quotations) > 10
    assert [line for path, line in quotations if line not in (ROOT / path).read_text()] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_resolves(page):
    def is_valid_link(path, anchor):
        target = (ROOT / page).parent / path if path else ROOT / page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
        return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text())
    assert [link for link in links if not is_valid_link(*link)] == []


# ---------------------------------------------------------------------------------------------------------------------
# Commands. tests/test_edits.py runs those of changing.md, and tests/experiments/test_papers.py those of papers.md.


@pytest.mark.parametrize("name", ["README", "docs/data", "docs/training", "docs/evaluation", "docs/results"])
def test_every_command_is_accepted_by_its_parser(name):
    commands = list_commands(f"{name}.md")
    assert commands
    for command in commands:
        command.check_syntax()


def test_the_examples_that_follow_make_demo_run(monkeypatch):
    monkeypatch.setitem(MODELS, "UNet-S", MODELS["TinyUNet"])
    demo_flags = re.search(r"python biflow.py (.+)", (ROOT / "Makefile").read_text())[1]
    biflow.main(build_argv(demo_flags, "--max-steps 2"))
    post_training, sampling, *_ = list_commands("README.md")
    post_training.run("--max-steps", "2")
    sampling.run()
    assert Image.open("mixflow.png").mode == "L"
    sweep = next(command for command in list_commands("docs/evaluation.md") if "results/demo" in command.argv)
    sweep.run("--sample", f"{sweep.get_value('--sample')} --num-samples 4")
    assert len(list(Path("results/demo/scores").glob("*.json"))) == 4


class CIFAR10Stub(list):
    classes = ["automobile", "cat", "horse", "ship"]

    def __init__(self, root, download):
        super().__init__((Image.fromarray(make_photo(i, 32)), i % 4) for i in range(100))


def test_the_data_page_writes_its_inputs_trains_and_samples(monkeypatch):
    monkeypatch.setattr("torchvision.datasets.CIFAR10", CIFAR10Stub)
    monkeypatch.setitem(MODELS, "UNet-S", MODELS["TinyUNet"])
    training_flags = "--max-steps 1 --global-batch-size 100"
    sampling_flags = "--num-sampling-steps 2 --per-proc-batch-size 5000"
    for command in list_commands("docs/data.md"):
        flags = {"biflow": training_flags, "mixflow": training_flags, "sample": sampling_flags}.get(command.module, "")
        command.run(*flags.split())

    assert np.load("plans.npz")["arr_0"].shape == (5000, 2, 12) and Path("upscaled.png").exists()
    for name, condition_shape in ("planner", [2]), ("superres", [3, 32, 32]):
        config = load_checkpoint(f"results/{name}-mixflow")["config"]
        assert config["condition_shape"] == condition_shape and config["val_path"]
    images, conditions = (array.astype(float) for array in np.load("data/superres-train.npz").values())
    assert 0 < np.abs(conditions - images).mean() < np.abs(conditions - np.roll(images, 1, axis=0)).mean() / 3
    assert np.abs(np.diff(conditions, axis=1)).mean() < 0.8 * np.abs(np.diff(images, axis=1)).mean()  # less detail

    image_counts = {"cifar/train": 90, "cifar/val": 10, "fifth/train": 18, "fifth/val": 2, "three": 75}
    assert {name: len(list(Path("data", name).glob("*/*.jpg"))) for name in image_counts} == image_counts
    inputs = {word for command in list_commands("docs/results.md") for word in command.argv if word.startswith("data/")}
    assert inputs and [path for path in inputs if not Path(path).exists()] == []


# ---------------------------------------------------------------------------------------------------------------------
# The pasted losses


@pytest.mark.parametrize("method", ["biflow", "mixflow"])
def test_a_readme_recipe_trains_and_samples_a_policy_with_torch_alone(method):
    """The data is chunks of 3 actions in 2 dimensions, distributed as N(3·goal, 0.5²). y is a dict."""
    imports = re.findall(r"^\s*(?:from|import) (\w+)", read_paste_block(method), re.M)
    assert set(imports) <= {"torch", "collections", "typing"}
    hidden_layers = [torch.nn.Linear(9, 64), torch.nn.SiLU(), torch.nn.Linear(64, 64), torch.nn.SiLU()]
    mlp = torch.nn.Sequential(*hidden_layers, torch.nn.Linear(64, 6))
    optimizer = torch.optim.Adam(mlp.parameters())

    def net(x, t, y, b=None):
        return mlp(torch.column_stack([x.flatten(1), t, y["goal"], 0 * t if b is None else b])).view_as(x)

    namespace = {"net": net}
    exec(read_paste_block(method), namespace)
    training_code, sampling_code = find_snippet("README.md", f"{method}_loss").split("\n\n")
    for step in range(1000):
        goal = torch.randint(2, (256, 1, 1)) - 0.5
        namespace |= {"y": {"goal": goal.flatten()}, "x1": 3 * goal + 0.5 * torch.randn(256, 3, 2)}
        exec(training_code, namespace)
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / 1000)
        optimizer.step()
        optimizer.zero_grad()
    exec(sampling_code, namespace)
    residual = namespace["x"] - 3 * goal
    assert abs((residual * goal.sign()).mean()) < 0.2 and residual.std() == pytest.approx(0.5, abs=0.1)


def predict_elementwise(x, t, y, b=0):
    return x.cos() + (t + y + b).view(-1, 1, 1)


def test_the_padding_recipe_ignores_the_padded_values():
    x1, losses = torch.randn(2, 5, 3), []
    for padding_value in 0, 100:
        x1[0, 2:] = padding_value
        namespace = build_user_namespace(
            net=predict_elementwise, x1=x1, y=torch.arange(2), lengths=torch.tensor([2, 5])
        )
        torch.manual_seed(0)
        exec(find_snippet("docs/pasting.md", "lengths"), namespace)
        losses.append(namespace["loss"])
    assert losses[0] == losses[1] > 1


def test_the_doubled_batch_gives_the_loss_of_two_calls():
    x1, y = torch.randn(2, 5, 3), torch.arange(2)
    namespace = build_user_namespace(net=predict_elementwise, x1=x1, y=y)
    torch.manual_seed(0)
    exec(find_snippet("docs/pasting.md", "def both"), namespace)
    torch.manual_seed(0)
    t = torch.rand(2)
    expected, _ = biflow.biflow_loss(predict_elementwise, torch.randn_like(x1), x1, t, y)
    torch.testing.assert_close(namespace["loss"], expected)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def sd3_namespace(request):
    """A user's program with a tiny SD3 transformer, after the snippet that reverses its time."""
    from diffusers import SD3Transformer2DModel

    sizes = {"joint_attention_dim": 8, "caption_projection_dim": 8, "pooled_projection_dim": 8, "pos_embed_max_size": 8}
    transformer = SD3Transformer2DModel(8, 2, 4, 2, 4, 2, out_channels=4, **sizes).to(request.param)
    shapes = {"latents": (2, 4, 8, 8), "prompt_embeds": (2, 3, 8), "pooled_prompt_embeds": (2, 8)}
    tensors = {name: torch.randn(shape).to(request.param) for name, shape in shapes.items()}
    namespace = build_user_namespace(transformer=transformer, **tensors)
    exec(find_snippet("docs/pasting.md", "def velocity"), namespace)
    return namespace


def test_the_reversed_time_adapter_matches_diffusers_scheduler(sd3_namespace):
    from diffusers import FlowMatchEulerDiscreteScheduler

    x, conditions = sd3_namespace["latents"], sd3_namespace["conditions"]
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(sigmas=[0.8, 0.4])
    output = sd3_namespace["transformer"](x, timestep=scheduler.timesteps[:1].expand(2), **conditions).sample
    expected = scheduler.step(output, scheduler.timesteps[0], x).prev_sample
    t, next_t = (1 - scheduler.sigmas[:2]).tolist()
    assert t == pytest.approx(0.2 / (3 - 2 * 0.2))  # its shift is that of sample_times
    actual = x + (next_t - t) * sd3_namespace["velocity"](x, torch.full((2,), t), conditions)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


def test_the_added_mode_starts_at_zero_trains_and_survives_a_save_and_a_load(sd3_namespace):
    inputs = sd3_namespace["latents"], torch.tensor([0.3, 0.6]), sd3_namespace["conditions"]

    def predict_both_modes():
        return [sd3_namespace["two_modes"](*inputs, torch.full((2,), b)) for b in (0, 1)]

    original_velocity, transformer = sd3_namespace["velocity"](*inputs), sd3_namespace["transformer"]
    exec(find_snippet("docs/pasting.md", "def two_modes"), sd3_namespace)
    assert all(torch.equal(output, original_velocity) for output in predict_both_modes())
    assert sd3_namespace["loss"].dtype == torch.float32
    sd3_namespace["loss"].backward()
    torch.optim.Adam(transformer.parameters(), 0.05).step()
    trained_outputs = predict_both_modes()
    assert not torch.equal(*trained_outputs)

    exec(find_snippet("docs/pasting.md", "save_pretrained"), sd3_namespace)
    assert sd3_namespace["transformer"] is not transformer and "mode" in sd3_namespace["transformer"].state_dict()
    torch.testing.assert_close(predict_both_modes(), trained_outputs, rtol=0, atol=0)
    assert torch.equal(sd3_namespace["velocity"](*inputs), trained_outputs[0])  # as the stock pipeline calls it


# ---------------------------------------------------------------------------------------------------------------------
# Sampling


def test_the_sampling_page_runs_on_a_trained_model(data):
    np.savez("ten-classes.npz", np.load(data)["arr_0"], np.arange(20) % 10)
    train(biflow, "ten-classes.npz", "results/demo", "--max-steps 10")
    train(mixflow, data, "results/mixflow-xl", "--max-steps 1")
    for command in list_commands("docs/sampling.md"):
        command.run("--num-samples", "2")
        assert Path(command.get_value("--out")).exists()

    for snippets in [find_snippet("README.md", "sample.draw")], read_code_blocks("docs/sampling.md"):
        exec("\n".join(snippets), namespace := {})
        assert [image.size for image in namespace["images"]] == [(8, 8)] * 2
    assert np.abs(np.array(namespace["reconstructions"], int) - namespace["images"]).max() <= 2
    assert namespace["log_likelihood"].isfinite().all()
    MODELS["TinyDiT"](8, 3, 3, modes=False, out_channels=6).load_state_dict(torch.load("sit.pt"))


def run_recipe(text, net, x1):
    """Run the sampling page's snippet that contains `text`, with the images of `x1`. Return its globals."""
    namespace = {"sample": sample, "net": net, "images": sample.decode_images(net, x1)}
    exec(find_snippet("docs/sampling.md", "encode_images") + find_snippet("docs/sampling.md", text), namespace)
    return namespace


def get_class_means(classes=(3, 8), repeat_count=1):
    return CLASS_MEANS[list(classes) * repeat_count].view(-1, 1, 1, 1)


@pytest.fixture
def x1():
    """One sample of each of the classes 3 and 8, which the recipes use, from the Gaussian network's data."""
    return get_class_means() + DEVIATION * torch.randn(2, *SHAPE)


@pytest.fixture(params=[["mix", "v", "x"], ["v"]], ids=["biflow", "mixflow"])
def net(request):
    return build_gaussian_network(request.param)


def test_inversion_finds_the_gaussians_noise(net, x1):
    result = run_recipe("reconstructions", net, x1)
    torch.testing.assert_close(result["noise"], (result["x1"] - get_class_means()) / DEVIATION, atol=1e-3, rtol=0)
    assert np.abs(np.array(result["reconstructions"], int) - result["images"]).max() <= 1


def test_editing_finishes_the_path_under_the_other_class(net, x1):
    result = run_recipe("edited", net, x1)
    t, target_means = result["start_time"], get_class_means([8, 3])
    assert ((result["x_t"] - t * result["x1"]) / (1 - t)).std() == pytest.approx(1, abs=0.2)
    expected = target_means + DEVIATION * (result["x_t"] - t * target_means) / compute_path_deviation(t)
    assert np.abs(np.array(result["edited"], int) - convert_to_uint8(expected)).max() <= 1


def test_inpainting_preserves_the_known_half_and_conditions_the_other_on_it(x1):
    net, new_halves = build_gaussian_network(brightness_deviation=2), []
    for top_offset, bottom_offset in (0, 0), (0, 0.2), (0.2, 0):
        torch.manual_seed(1)
        result = run_recipe("inpainted", net, x1 + torch.tensor([top_offset] * 2 + [bottom_offset] * 2)[:, None])
        inpainted = np.array(result["inpainted"], int)
        assert np.array_equal(inpainted[:, :2], np.array(result["images"])[:, :2])
        new_halves.append(inpainted[:, 2:] / 127.5)
    assert np.array_equal(new_halves[1], new_halves[0])  # the masked values have no influence
    assert 0.08 < np.mean(new_halves[2] - new_halves[0]) < 0.2  # the exact conditional mean moves by 0.19


def test_the_likelihood_matches_the_gaussians_density(net, x1):
    result = run_recipe("log_likelihood", net, x1)
    expected = stats.norm.logpdf(result["x1"], get_class_means(), DEVIATION).sum((1, 2, 3))
    assert result["log_likelihood"].numpy() == pytest.approx(expected, abs=0.02)


def test_the_likelihood_is_unbiased_for_correlated_values(x1):
    dimension, brightness_deviation = x1[0].numel(), 2
    net = build_gaussian_network(brightness_deviation=brightness_deviation)
    result = run_recipe("log_likelihood", net, x1.repeat(500, 1, 1, 1))  # each row has its own probe
    covariance = DEVIATION**2 * np.eye(dimension) + (brightness_deviation**2 - DEVIATION**2) / dimension
    expected = stats.multivariate_normal.logpdf((result["x1"][:2] - get_class_means()).flatten(1), cov=covariance)
    assert result["log_likelihood"].view(500, 2).mean(0).numpy() == pytest.approx(expected, abs=0.5)


def test_reflow_pairs_each_noise_with_its_own_sample(net, x1):
    result = run_recipe("latents =", net, x1)
    expected = get_class_means(result["labels"].tolist()) + DEVIATION * result["noise"]
    torch.testing.assert_close(result["latents"], expected, atol=5e-3, rtol=0)
