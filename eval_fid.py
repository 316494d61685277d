"""Score samples against a reference: FID, sFID, IS, precision and recall by ADM's protocol, or FD-DINOv2.

    python eval_fid.py imagenet256 samples.npz
    python eval_fid.py cifar10 euler.npz adams.npz       a table, with the settings that differ
    torchrun --nproc_per_node=8 eval_fid.py data/imagenet samples.npz --features dinov2

Each set is an .npz file, or images in a directory, a zip or shards.
"""

import json
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import cli, distributed
from support.cli import Parser, UserError, handle_cli_errors, parse_path
from support.data import arrays
from support.data.images import ImageSource, configure_pillow
from support.data.sources import NAMED_DATASETS, open_image_source
from support.distributed import print_on_rank_zero, run_on_rank_zero
from support.feature_extractors import DINOv2, Inception
from support.filesystem import compute_digest, download_file, open_atomic
from support.metrics import ProgressBar
from support.precision import configure_tf32
from support.sample_writer import Protocol, read_protocol

ADM_URL = "https://openaipublic.blob.core.windows.net/diffusion/jul-2021/ref_batches/imagenet/"
ADM_FILES = {"imagenet256": "256/VIRTUAL_imagenet256_labeled.npz", "imagenet512": "512/VIRTUAL_imagenet512.npz"}
STANDARD_COUNT = 50_000
BALANCED_NOTE = "the labels are balanced, as RAE's are, which lowers FID by about 0.1 from DiT's and SiT's random ones"
INCEPTION_TITLES = {"fid": "FID", "sfid": "sFID", "is": "IS", "precision": "Precision", "recall": "Recall"}
TITLES = INCEPTION_TITLES | {"fd_dinov2": "FD-DINOv2"}

Statistics = dict[str, np.ndarray]  # ADM's mu, sigma, mu_s and sigma_s, and `features`: pooled features of each image

# ---------------------------------------------------------------------------------------------------------------------
# The metrics


def compute_frechet_distance(mu1: Any, sigma1: Any, mu2: Any, sigma2: Any) -> float:
    """|mu1 - mu2|² + tr(sigma1 + sigma2 - 2·sqrt(sigma1·sigma2)), for arrays or tensors.

    If sigma1 = L·Lᵀ, then sigma1·sigma2 has the eigenvalues of the symmetric Lᵀ·sigma2·L, so no matrix root is needed.
    """
    mu1, sigma1, mu2, sigma2 = tensors = [torch.as_tensor(a, dtype=torch.float64) for a in (mu1, sigma1, mu2, sigma2)]
    is_valid = mu1.ndim == 1 and mu1.shape == mu2.shape and sigma1.shape == sigma2.shape == (len(mu1), len(mu1))
    if not (is_valid and all(tensor.isfinite().all() for tensor in tensors)):
        raise ValueError(f"expected finite statistics of the shapes (D,) and (D, D), got {[t.shape for t in tensors]}")
    factor, is_singular = torch.linalg.cholesky_ex(sigma1)
    if is_singular:  # as with fewer images than features
        values, vectors = torch.linalg.eigh(sigma1)
        factor = vectors * values.clamp(min=0).sqrt()
    root_trace = torch.linalg.eigvalsh(factor.T @ sigma2 @ factor).clamp(min=0).sqrt().sum()
    return max(0.0, float((mu1 - mu2).square().sum() + sigma1.trace() + sigma2.trace() - 2 * root_trace))


def compute_inception_score(features: Tensor, classifier: Tensor, chunk_size: int = 5000) -> float:
    """exp(KL(p(class | image) || p(class))), averaged over random chunks. ADM's logits have no bias."""
    # Sorting by a random projection before the seeded shuffle makes the chunks independent of the input order.
    generator = torch.Generator().manual_seed(0)
    order = (features @ torch.randn(features.shape[1], generator=generator).to(features)).argsort().cpu()
    scores = []
    for indices in order[torch.randperm(len(features), generator=generator)].split(chunk_size):
        p = (features[indices] @ classifier.T).double().softmax(dim=1)
        scores.append(float((p.xlogy(p) - p.xlogy(p.mean(dim=0))).sum(dim=1).mean().exp()))
    return sum(scores) / len(scores)


def compute_precision_recall(samples: Tensor, reference: Tensor, k: int = 3, block_size: int = 1000) -> list[float]:
    """Kynkäänniemi et al. (2019): the fraction of each set that lies in a k-nearest-neighbour ball of the other."""
    buffer = samples.new_empty(block_size * max(len(samples), len(reference)))  # reused, so the heap cannot fragment

    def iterate_squared_distances(queries: Tensor, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        query_norms, norms = (torch.einsum("nd,nd->n", x, x) for x in (queries, points))
        for block in (slice(start, start + block_size) for start in range(0, len(queries), block_size)):
            out = buffer[: len(queries[block]) * len(points)].view(-1, len(points))
            yield block, torch.addmm(norms, queries[block], points.T, alpha=-2, out=out).add_(query_norms[block, None])

    def compute_radii(points: Tensor) -> Tensor:
        radii = points.new_empty(len(points))
        for block, distances in iterate_squared_distances(points, points):
            radii[block] = distances.topk(k + 1, largest=False).values[:, k]  # index 0 is the point itself
        return radii.clamp(min=0)

    sample_radii, reference_radii = compute_radii(samples), compute_radii(reference)
    is_precise, is_recalled = (torch.zeros_like(radii, dtype=torch.bool) for radii in (sample_radii, reference_radii))
    for block, distances in iterate_squared_distances(samples, reference):
        is_precise[block] = (distances <= reference_radii).any(dim=1)
        is_recalled |= (distances <= sample_radii[block, None]).any(dim=0)
    return [int(mask.count_nonzero()) / len(mask) for mask in (is_precise, is_recalled)]


def compute_scores(samples: Statistics, reference: Statistics, net: Any) -> dict[str, float | None]:
    """A score that the two sets do not allow is None."""

    def compute_distance(suffix: str) -> float | None:
        moments = [statistics.get(key + suffix) for statistics in (reference, samples) for key in ("mu", "sigma")]
        return None if any(moment is None for moment in moments) else compute_frechet_distance(*moments)

    if isinstance(net, DINOv2):
        return {"fd_dinov2": compute_distance("")}
    scores = dict.fromkeys(INCEPTION_TITLES) | {"fid": compute_distance(""), "sfid": compute_distance("_s")}
    classifier = net.net.fc.weight
    generated, real = (torch.as_tensor(s.get("features", []), device=classifier.device) for s in (samples, reference))
    scores["is"] = compute_inception_score(generated, classifier) if len(generated) else None
    if min(len(generated), len(real)) > 3:  # a radius needs three neighbours
        scores["precision"], scores["recall"] = compute_precision_recall(generated, real)
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# From images to statistics


@dataclass
class ImageSet:
    name: str
    source: ImageSource | None  # None if the file has only statistics
    stored: Statistics  # these override the images': ADM's are of all ImageNet, and its images are only a subset
    protocol: Protocol  # sample.py's settings, or empty
    size: tuple[int, ...]  # (H, W), or empty if there are no images


def open_image_set(name: str, net: Any) -> ImageSet:
    path = download_file(ADM_URL + ADM_FILES[name], Path(ADM_FILES[name]).name) if name in ADM_FILES else Path(name)
    if arrays.find_float_header(str(path), "arr_0"):
        raise UserError(f"{name} holds float arrays, not uint8 images: use python -m experiments.curve --distances")
    keys = arrays.read_checksums(path) if path.is_file() and path.suffix.lower() == ".npz" else {}
    stored = {key: arrays.read_array(path, key) for key in keys if key in ("mu", "sigma", "mu_s", "sigma_s")}
    if isinstance(net, DINOv2) and "arr_0" in keys and np.shape(stored.get("mu", ())) == (2048,):
        stored = {}  # ADM's statistics are of Inception's features, so only the images can be used
    for suffix, size in net.feature_sizes.items():
        moments = [stored.get(key + suffix, np.zeros(0)) for key in ("mu", "sigma")]
        is_expected = any(moment.size for moment in moments) if suffix else stored
        shapes = [moment.shape for moment in moments if moment.dtype.kind == "f" and np.isfinite(moment).all()]
        if is_expected and shapes != [(size,), (size, size)]:
            raise UserError(f"{name}: mu{suffix} and sigma{suffix} must be finite statistics of {size} features")
    if stored and "arr_0" not in keys:
        return ImageSet(name, None, stored, {}, ())

    source = open_image_source(name if name in NAMED_DATASETS else str(path), use_labels=False)
    if source.skipped:
        print_on_rank_zero(f"{name}: skipped {'; '.join(source.skipped)}")
    protocol = read_protocol(path) or {}
    if len(source) != protocol.get("num_samples", len(source)):
        raise UserError(f"{name} has {len(source)} of its {protocol['num_samples']} images: let sample.py finish")
    if len(source) < 2 and not stored:
        raise UserError(f"{name} has one image, and a covariance needs at least two")
    # Files may differ in size. If a subset of them does, the set's size is the square of their shortest side.
    indices = range(0, len(source), -(-len(source) // 64)) if source.file_names else [0]
    sizes = {pixels.shape[:2] for pixels in source.read_images(indices, 0)}
    return ImageSet(name, source, stored, protocol, sizes.pop() if len(sizes) == 1 else (min(map(min, sizes)),) * 2)


@torch.no_grad()
def compute_feature_statistics(source: ImageSource, net: Any, size: Any, limit: int, args: Namespace) -> Statistics:
    """Stream each rank's images, cropped to `size`, into running sums. Keep up to `limit` evenly spaced features."""
    count, device = len(source), next(net.parameters()).device
    local_indices = np.array_split(np.arange(count), distributed.world_size)[distributed.rank].tolist()
    feature_indices = {i * count // min(count, limit): i for i in range(min(count, limit))}  # by image index
    features = torch.zeros(len(feature_indices), net.feature_sizes[""])
    sums = {key: torch.zeros(n + 1, n + 1, dtype=torch.float64, device=device) for key, n in net.feature_sizes.items()}

    def accumulate_sums() -> None:
        with ProgressBar(source.name, len(local_indices)) as progress:
            images = progress.iterate(source.read_images(local_indices, args.num_workers, size=size))
            for batch in batched(zip(local_indices, images, strict=True), args.per_proc_batch_size):  # noqa: B911
                x = torch.from_numpy(np.stack([pixels for _, pixels in batch])).to(device)
                outputs = net(x.permute(0, 3, 1, 2).expand(-1, 3, -1, -1))
                for suffix, output in outputs.items():  # with a 1 appended, one product sums both x and x·xᵀ
                    padded = torch.nn.functional.pad(output.double(), (0, 1), value=1)
                    sums[suffix].addmm_(padded.T, padded)
                for (index, _), feature in zip(batch, outputs[""].cpu(), strict=True):
                    if index in feature_indices:
                        features[feature_indices[index]] = feature

    distributed.run_on_all_ranks(accumulate_sums)
    statistics = {"features": distributed.all_reduce_sum(features).numpy()}
    for suffix, local_sum in sums.items():
        total = distributed.all_reduce_sum(local_sum.cpu())
        if not total.isfinite().all():
            raise UserError(f"{net.name} gives features that are not finite")
        mu = total[-1, :-1] / count
        statistics[f"mu{suffix}"] = mu.numpy()
        statistics[f"sigma{suffix}"] = ((total[:-1, :-1] - count * mu.outer(mu)) / max(1, count - 1)).numpy()
    return statistics


def list_protocol_warnings(samples: ImageSet, reference: ImageSet, net: Any) -> list[str]:
    """Return the reasons why the scores are not comparable with published ones."""
    warnings = [] if net.is_standard else [f"{net.name} is not the standard network"]
    if samples.source and not samples.stored and (count := len(samples.source)) != STANDARD_COUNT:
        warnings.append(f"there are {count:,} samples, not {STANDARD_COUNT:,}, and scores depend on their number")
    if re.search("in.turn$", str(samples.protocol.get("labels"))):  # format 1 has "in turn" and "in-turn"
        warnings.append("the labels were taken in turn, which lowers FID by about 0.1 (use --label-order random)")
    if reference.source and not reference.stored and len(reference.source) < STANDARD_COUNT:
        warnings.append(f"the reference statistics are of only {len(reference.source):,} images")
    if reference.source and not reference.source.file_names and samples.size not in ((), reference.size):
        warnings.append(f"the samples are {samples.size} pixels and the reference images {reference.size}")
    return warnings


class Evaluator:
    """A reference and a feature extractor, which score any number of sample sets. All ranks must call it."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        device = distributed.init_distributed()
        self.net: Any = (Inception if args.features == "inception" else DINOv2)(args.weights).to(device)
        self.reference = open_image_set(args.reference, self.net)
        source, stored = self.reference.source, [array.tobytes()[:65536] for array in self.reference.stored.values()]
        content = source and (source.cache_key, source.content_sample)
        self.fingerprint = compute_digest(self.net.fingerprint, content, stored)

    def get_statistics(self, images: ImageSet, size: tuple[int, ...]) -> Statistics:
        """Only the reference's statistics are cached."""
        if images.source is None:
            return images.stored
        is_reference = images is self.reference
        limit = 0 if isinstance(self.net, DINOv2) else STANDARD_COUNT if is_reference else len(images.source)
        path = Path(self.args.cache_dir, f"{images.source.name[:40]}-{compute_digest(self.fingerprint, size)}.npz")
        if is_reference and run_on_rank_zero(path.exists):
            statistics = {key: arrays.read_array(path, key) for key in arrays.read_checksums(path)}
        else:
            statistics = compute_feature_statistics(images.source, self.net, size, limit, self.args)
            if is_reference and distributed.rank == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                with open_atomic(path) as file:
                    np.savez(file, allow_pickle=False, **statistics)
        return images.stored | {"features": statistics["features"]} if images.stored else statistics

    def score_samples(self, samples: ImageSet) -> dict[str, Any]:
        """Return the scores and their settings, as --json writes them."""
        net, reference = self.net, self.reference
        # Both sets are cropped to one size: the reference's if it is an array, and else the samples'.
        is_array = reference.source and not reference.source.file_names
        size = reference.size if is_array else samples.size or reference.size
        sample_statistics, reference_statistics = (self.get_statistics(images, size) for images in (samples, reference))
        warnings = list_protocol_warnings(samples, reference, net)
        is_balanced = str(samples.protocol.get("labels")).endswith("balanced")
        return run_on_rank_zero(lambda: compute_scores(sample_statistics, reference_statistics, net)) | {
            "samples": samples.name,
            "num_samples": len(samples.source) if samples.source else None,
            "shuffled_for_is": samples.source is not None,
            "preprocessing": f"both sets resized and centre-cropped to {size[0]} x {size[1]}" if size else None,
            "reference": reference.name,
            "reference_images": len(reference.source) if reference.source else None,
            "reference_statistics": "stored in the file" if reference.stored else "from its images",
            "precision_recall_references": len(reference_statistics.get("features", [])),
            "network": f"{net.name} ({net.fingerprint[:8]})",
            "protocol": samples.protocol or None,
            "comparable": not warnings,
            "notes": [*warnings, BALANCED_NOTE] if is_balanced else warnings,
        }


# ---------------------------------------------------------------------------------------------------------------------
# The command


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print aligned Markdown, with a column for each key of any row."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [keys, ["---"] * len(keys), *([str(row.get(key, "")) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print_on_rank_zero(f"| {' | '.join(map(str.ljust, line, widths))} |")


def print_records(records: list[dict[str, Any]]) -> None:
    """Print one record as a list, or several as a table of the settings that differ and a list of the others."""
    scores, settings = [], []
    for record in records:
        scores.append({TITLES[k]: "n/a" if v is None else f"{v:.4f}" for k, v in record.items() if k in TITLES})
        values = {k: v for k, v in record.items() if k not in (*TITLES, "protocol", "comparable", "notes")}
        prefix = "sampling " if len(records) == 1 else ""
        settings.append(values | {prefix + key: value for key, value in (record["protocol"] or {}).items()})
    common = {key: value for key, value in settings[0].items() if all(s.get(key) == value for s in settings)}
    if len(records) == 1:
        for title, score in scores[0].items():
            print_on_rank_zero(f"{title:<10}{score:>12}")
    else:
        differences = [{key: value for key, value in values.items() if key not in common} for values in settings]
        print_table([values | score for values, score in zip(differences, scores, strict=True)])
    for line in "", *(f"{key:<29} {value}" for key, value in common.items()), "":
        print_on_rank_zero(line)
    for record in filter(lambda record: record["notes"], records):
        heading = "Note" if record["comparable"] else "Not comparable with published scores"
        name = f" ({record['samples']})" if len(records) > 1 else ""
        print_on_rank_zero(f"{heading}{name}: {'; '.join(record['notes'])}.")


def check_json_path(path: Path) -> None:
    """Only earlier scores may be overwritten."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size:
        with open(path, "rb") as file:
            if not re.match(rb'\[?\s*{\s*"(fid|fd_dinov2)":', file.read(32)):
                raise UserError(f"{path} exists and does not contain scores: delete it, or choose another --json")


def add_flags(parser: Parser) -> Parser:
    flag = parser.flag
    flag("reference", "a set of images or statistics, imagenet256, imagenet512 or cifar10", type=parse_path)
    flag("samples", "one or more sets of images", type=parse_path, nargs="+")
    flag("--features", "the feature extractor", choices=("inception", "dinov2"), default="inception")
    flag("--weights", "an Inception file or a DINOv2 model (default: download the standard one)", type=parse_path)
    flag("--json", "also write the scores and their settings here; a list for several sets", type=parse_path)
    flag("--cache-dir", "where a reference's statistics are stored", type=parse_path, default="cache")
    flag("--per-proc-batch-size", "images in a batch on each rank", type=cli.parse_positive_int, default=32)
    flag("--num-workers", "threads that read images on each rank", type=cli.parse_non_negative_int, default=4)
    return parser


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    args = add_flags(Parser(__doc__)).parse_args(argv)
    configure_pillow()
    configure_tf32("fp32")  # cuDNN allows TF32 by default
    if args.json:
        check_json_path(Path(args.json))
    evaluator = Evaluator(args)
    sample_sets = [open_image_set(name, evaluator.net) for name in args.samples]  # validate all before scoring any
    records = [evaluator.score_samples(samples) for samples in sample_sets]
    print_records(records)
    if args.json and distributed.rank == 0:
        with open_atomic(Path(args.json)) as file:
            file.write(json.dumps(records if len(records) > 1 else records[0], indent=1).encode())


if __name__ == "__main__":
    main()
