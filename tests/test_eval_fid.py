import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import build_argv, make_photo, run_expecting_error, write_image_directory
from PIL import Image, ImageFilter
from plots import parse_tables
from stubs import InceptionStub, compute_exact_distance

import eval_fid
import sample
from eval_fid import compute_frechet_distance, compute_inception_score, compute_precision_recall
from support import feature_extractors
from support.data.images import center_crop


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Seeded weights for the FID network. With the default initialization, the features would vanish."""
    from torchvision.models import inception_v3

    torch.manual_seed(0)
    net = inception_v3(weights=None, num_classes=1008, aux_logits=False, init_weights=False)
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    path = tmp_path_factory.mktemp("inception") / "seeded.pth"
    torch.save(net.state_dict(), path)
    yield path
    path.unlink()


@pytest.fixture
def stub(monkeypatch):
    monkeypatch.setattr(eval_fid, "Inception", InceptionStub)


def make_photos(indices, size=16):
    return np.stack([make_photo(i, size) for i in indices])


def make_class_images(labels):
    """Return images that InceptionStub assigns to these classes."""
    images = np.zeros((len(labels), 8, 8, 3), np.uint8)
    images[np.arange(len(labels)), 0, labels] = 255
    return images


def write_images(directory, images):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(f"{directory}/{index:02d}.bmp")


def evaluate(*flags):
    eval_fid.main(build_argv(*flags, "--json scores.json"))
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize("row_count", [10, 500])  # fewer and more rows than features
def test_frechet_distance_matches_closed_forms_and_scipy(row_count):
    rng = np.random.default_rng(row_count)
    a, b = rng.normal(size=(row_count, 30)) @ rng.normal(size=(30, 30)), rng.normal(size=(row_count, 30)) + 1
    (mu1, sigma1), (mu2, sigma2) = ((x.mean(0), np.cov(x.T)) for x in (a, b))
    actual, mean_term = compute_frechet_distance(mu1, sigma1, mu2, sigma2), ((mu1 - mu2) ** 2).sum()
    assert actual == pytest.approx(compute_exact_distance(a, b), rel=1e-6)
    if row_count > 30:
        assert actual == pytest.approx(mean_term + np.trace(sigma1 + sigma2 - 2 * scipy.linalg.sqrtm(sigma1 @ sigma2)))
    assert compute_frechet_distance(mu1, sigma1, mu1, sigma1) == pytest.approx(0, abs=1e-3)
    std1, std2 = rng.uniform(0.1, 2, (2, 30))
    expected = mean_term + ((std1 - std2) ** 2).sum()
    assert compute_frechet_distance(mu1, np.diag(std1**2), mu2, np.diag(std2**2)) == pytest.approx(expected)
    for invalid in (mu1[:5], sigma1, mu2, sigma2), (mu1, sigma1 * np.nan, mu2, sigma2):
        with pytest.raises(ValueError):
            compute_frechet_distance(*invalid)


def test_inception_score_matches_closed_forms_in_any_order():
    classifier = torch.eye(8) * 1000
    assert compute_inception_score(torch.ones(40, 8), torch.randn(8, 8)) == pytest.approx(1)
    assert compute_inception_score(torch.eye(8).repeat(5, 1), classifier) == pytest.approx(8)
    assert compute_inception_score(torch.eye(8)[:6], classifier, chunk_size=4) == pytest.approx((4 + 2) / 2)
    features = torch.randn(200, 8)
    scores = {compute_inception_score(features[torch.randperm(200)], classifier, chunk_size=20) for _ in range(3)}
    assert len(scores) == 1


def test_precision_and_recall_match_torch_fidelity():
    from torch_fidelity.metric_prc import calculate_precision_recall_full

    samples, reference = torch.randn(700, 6) * 0.6 + 1, torch.randn(300, 6)
    precision, recall = compute_precision_recall(samples, reference, block_size=128)
    assert (precision, recall) == pytest.approx(calculate_precision_recall_full(samples, reference))
    assert 0.01 < recall < precision < 0.99


def test_scores_match_torch_fidelity_and_spatial_features_are_in_adm_order(weights, capsys):
    from torch_fidelity import FeatureExtractorInceptionV3
    from torch_fidelity.metric_prc import calculate_precision_recall_full

    images = make_photos(range(7))
    write_images("real", images[:5])
    np.savez("fake.npz", images[3:])
    record = evaluate("real fake.npz --per-proc-batch-size 3 --weights", weights)
    assert "Not comparable" in capsys.readouterr().out and len(record["notes"]) == 3

    net, block_outputs = FeatureExtractorInceptionV3("net", ["2048", "logits_unbiased"], str(weights)), []
    net.Mixed_6d.register_forward_hook(lambda _, __, output: block_outputs.append(output))  # the 1x1 branch is first
    features, logits = net(torch.tensor(images).permute(0, 3, 1, 2))
    assert record["fid"] == pytest.approx(compute_exact_distance(features[3:], features[:5]), rel=1e-3)
    expected = calculate_precision_recall_full(features[3:], features[:5])
    assert (record["precision"], record["recall"]) == pytest.approx(expected)
    p = logits[3:].double().softmax(1)
    assert record["is"] == pytest.approx(float((p * (p / p.mean(0)).log()).sum(1).mean().exp()), rel=1e-5)

    spatial = torch.stack([block_outputs[0][:, c, h, w] for h in range(17) for w in range(17) for c in range(7)], 1)
    assert record["sfid"] == pytest.approx(compute_exact_distance(spatial[3:], spatial[:5]), rel=1e-3)
    (cache_path,) = Path("cache").iterdir()
    np.testing.assert_allclose(np.load(cache_path)["mu_s"], spatial[:5].mean(0), atol=1e-3)
    cache_path.unlink()  # 66 MB


def test_invalid_inception_weights_are_rejected(data, monkeypatch):
    torch.save({"net": torch.nn.ReLU()}, "object.pth")
    assert "not a state dict" in run_expecting_error(eval_fid.main, data, data, "--weights object.pth")
    monkeypatch.setattr(feature_extractors, "INCEPTION_URL", Path("object.pth").absolute().as_uri())
    assert "invalid hash" in run_expecting_error(eval_fid.main, data, data)


def test_dinov2_distance_increases_with_blur(monkeypatch):
    monkeypatch.setattr(feature_extractors.DINOv2.__init__, "__defaults__", (28, False))  # instead of 224 px
    np.savez("real.npz", make_photos(range(30), 32), mu=np.zeros(2048), sigma=np.zeros(1))  # Inception's are ignored
    for radius in 0, 1, 3:
        blur = ImageFilter.GaussianBlur(radius)
        np.savez(f"{radius}.npz", [np.asarray(Image.fromarray(x).filter(blur)) for x in make_photos(range(30, 60), 32)])
    records = evaluate("real.npz 0.npz 1.npz 3.npz --features dinov2 --weights facebook/dinov2-small")
    assert 0 < records[0]["fd_dinov2"] < records[1]["fd_dinov2"] < records[2]["fd_dinov2"]


def test_stored_statistics_take_precedence_and_the_reference_is_cached(stub, monkeypatch):
    np.savez("fake.npz", images := make_photos(range(5)))
    Path("site/256").mkdir(parents=True)
    stored = {"mu": np.full(4, 1e4), "sigma": np.eye(4, dtype=np.float32)}
    np.savez("site/256/VIRTUAL_imagenet256_labeled.npz", images, **stored, mu_clip=np.zeros(3))
    monkeypatch.setattr(eval_fid, "ADM_URL", Path("site").absolute().as_uri() + "/")
    compute, names = eval_fid.compute_feature_statistics, []
    monkeypatch.setattr(eval_fid, "compute_feature_statistics", lambda *a: names.append(a[0].name) or compute(*a))
    first, second = (evaluate("imagenet256 fake.npz") for _ in range(2))
    assert first["fid"] > 1e8 and first["precision"] == 1 and first["sfid"] is None
    assert first == second and names == ["fake", "VIRTUAL_imagenet256_labeled", "fake"]
    np.savez("statistics.npz", **stored)
    record = evaluate("statistics.npz fake.npz")
    assert (record["fid"], record["is"], record["precision"]) == (first["fid"], first["is"], None)
    assert evaluate("statistics.npz statistics.npz")["fid"] == 0


def test_reference_cache_detects_new_content_with_equal_names_sizes_and_mtimes(stub):
    np.savez("fake.npz", make_photos(range(5)))
    scores = []
    for start in 0, 5:
        write_images("real", make_photos(range(start, start + 5)))
        for path in Path("real").iterdir():
            os.utime(path, (0, 0))
        scores.append(evaluate("real fake.npz")["fid"])
    assert scores[0] < 1e-3 and scores[1] > 1


def test_several_sets_give_one_table_of_the_settings_that_differ(stub, run, data, capsys):
    for name, flags in ("a.npz", "--cfg-scale 2 --classes 0 1"), ("b.npz", "--cfg-scale 3 --label-order balanced"):
        solver = "--sampling-method euler --num-sampling-steps 2"
        sample.main(build_argv("--ckpt", run, "--num-samples 6", solver, flags, "--out", name))
    expected = [evaluate(data, name) for name in ("a.npz", "b.npz")]
    assert "sampling cfg_scale            2.0\n" in capsys.readouterr().out
    assert evaluate(data, "a.npz b.npz") == expected
    output = capsys.readouterr().out
    (table,) = parse_tables(output)
    settings = {"samples", "classes", "label_order", "labels", "cfg_scale"}
    assert table[0].keys() == {*settings, "FID", "sFID", "IS", "Precision", "Recall"}
    assert [(row["cfg_scale"], row["FID"]) for row in table] == [
        (scale, f"{record['fid']:.4f}") for scale, record in zip(("2.0", "3.0"), expected, strict=True)
    ]
    assert output.count("euler") == 1
    assert "in turn" in expected[0]["notes"][1] and expected[1]["notes"][-1] == eval_fid.BALANCED_NOTE
    assert evaluate(data, "a.npz") == expected[0]  # a list of scores may be overwritten


@pytest.mark.parametrize(
    "labels, expected_output",
    [
        ("4 classes in turn", "Not comparable with published scores: the labels were taken in turn"),
        ("4 classes, balanced", "Note: the labels are balanced"),
        ("4 classes, random", None),
        (None, None),
    ],
)
def test_label_order_determines_comparability(labels, expected_output, stub, monkeypatch, capsys):
    monkeypatch.setattr(eval_fid, "STANDARD_COUNT", 8)
    protocol = {"labels": labels, "label_order": "in-turn", "num_samples": 8}
    np.savez("fake.npz", make_photos(range(8)), protocol=json.dumps(protocol))
    record = evaluate("fake.npz fake.npz")
    assert record["comparable"] == (labels != "4 classes in turn")
    assert expected_output in capsys.readouterr().out if expected_output else not record["notes"]


def test_inception_score_is_equal_for_class_directories_and_labels_in_turn(stub, monkeypatch):
    monkeypatch.setattr(compute_inception_score, "__defaults__", (10,))  # in file order, the scores are 1 and 3.9
    for label in range(4):
        write_images(f"sorted/{label}", make_class_images([label] * 10))
    np.savez("cyclic.npz", make_class_images(np.arange(40) % 4))
    by_class, in_turn = evaluate("cyclic.npz sorted cyclic.npz")
    assert by_class["is"] == in_turn["is"] > 3


def test_both_sets_get_the_same_crop(stub):
    wide = make_photos(range(6), 32)[:, :16]
    write_images("wide", wide)
    shutil.make_archive("wide", "zip", "wide")
    np.savez("square.npz", [center_crop(pixels, (8, 8)) for pixels in wide])
    mixed = [wide[0], wide[1].transpose(1, 0, 2), make_photo(0, 24)]
    write_images("mixed", mixed)
    write_images("reversed", mixed[::-1])
    expected_sizes = {
        "wide wide.zip": "16 x 32",
        "wide.zip square.npz": "8 x 8",
        "square.npz wide": "8 x 8",
        "mixed reversed": "16 x 16",
        "reversed mixed": "16 x 16",
    }
    for names, size in expected_sizes.items():
        record = evaluate(names)
        assert record["fid"] < 1e-2 and record["preprocessing"].endswith(size), names
    assert "the samples are (16, 32) pixels and the reference images (8, 8)" in evaluate("square.npz wide")["notes"]


def test_skipped_shards_are_reported(stub, data, capsys):
    write_images("images", make_photos(range(2), 8))
    Path("shards").mkdir()
    for name in "train-000.tar", "train-001.tar", "val-000.tar":
        with tarfile.open(f"shards/{name}", "w") as archive:
            for index in range(2):
                archive.add(f"images/0{index}.bmp", f"{name[:-4]}-{index}.bmp")
    assert evaluate("shards", data)["reference_images"] == 4
    assert "shards: skipped val-000.tar" in capsys.readouterr().out


def test_invalid_sets_are_rejected_before_any_is_scored(stub, data, monkeypatch):
    monkeypatch.delattr(eval_fid, "compute_feature_statistics")
    np.savez("one.npz", make_photos([0]))
    np.savez("dinov2.npz", mu=np.zeros(384), sigma=np.eye(384))
    np.savez("mean.npz", mu=np.zeros(4))
    np.savez("nan.npz", mu=np.zeros(4), sigma=np.full((4, 4), np.nan))
    np.savez("floats.npz", np.zeros((4, 2), np.float32))
    Path("truncated.npz").write_bytes(data.read_bytes()[:500])
    (write_image_directory("unfinished", ["0.png", "1.png"]) / "protocol.json").write_text('{"num_samples": 9}')
    expected_errors = dict.fromkeys(["dinov2.npz", "mean.npz", "nan.npz"], "finite statistics of 4 features") | {
        "floats.npz": "float arrays",
        "truncated.npz": "corrupt",
        "one.npz": "at least two",
        "unfinished": "2 of its 9",
        "missing": "does not exist",
    }
    for name, expected in expected_errors.items():
        assert expected in run_expecting_error(eval_fid.main, name, data)
        assert expected in run_expecting_error(eval_fid.main, data, data, name)


def test_json_overwrites_only_scores(stub):
    np.savez("real.npz", make_photos(range(2)))
    Path("notes.json").write_text("{}")
    for path in Path("real.npz"), Path("notes.json"):
        expected = path.read_bytes()
        assert "another --json" in run_expecting_error(eval_fid.main, "real.npz real.npz --json", path)
        assert path.read_bytes() == expected


def test_paths_are_expanded_and_tf32_is_disabled(stub, monkeypatch):
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    np.savez("home/real.npz", make_photos(range(2)))
    eval_fid.main(build_argv("~/real.npz ~/real.npz --json=~/scores.json --cache-dir=~/cache"))
    assert sorted(os.listdir("home")) == ["cache", "real.npz", "scores.json"] and os.listdir() == ["home"]
    assert not torch.backends.cudnn.allow_tf32
