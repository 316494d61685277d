"""Write synthetic float arrays to train on: python -m experiments.vectors

tones.npy, drives.npy and moons.npy are unconditional. trajectories.npz holds the drives as (N, 2, 12) in arr_0, and
their last positions, the goals, in arr_1. Each has a validation file, NAME-val. goals.npy is for --conditions.
"""

from pathlib import Path

import numpy as np

from support import cli


def sample_datasets(count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    # 64 values: a decaying note and its octave, at any pitch and phase.
    time, (pitch, phase, decay, octave) = np.linspace(0, 1, 64), rng.random((4, count, 1))
    angle = 2 * np.pi * ((2 + 4 * pitch) * time + phase)
    tones = np.exp(-2 * decay * time) * (np.sin(angle) + octave * np.sin(2 * angle)) + rng.normal(0, 0.02, angle.shape)
    # 24 values: 12 x and then 12 y coordinates of a car that drives straight, left or right, at any speed.
    heading = rng.normal(rng.integers(-1, 2, (count, 1)), 0.1) * np.linspace(0, np.pi / 2, 12)
    drives = rng.uniform(0.1, 0.2, (count, 1)) * np.hstack([np.cos(heading).cumsum(1), np.sin(heading).cumsum(1)])
    # 2 values: two half circles.
    angle, sign = rng.uniform(0, np.pi, (count, 1)), rng.choice([-1, 1], (count, 1))
    moons = rng.normal(sign * np.hstack([np.cos(angle) - 0.5, np.sin(angle) - 0.25]), 0.05)
    return {"tones": tones.astype(np.float32), "drives": drives.astype(np.float32), "moons": moons.astype(np.float32)}


@cli.handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = cli.Parser(__doc__)
    parser.flag("--out", "the output directory", type=cli.parse_path, default="data/vectors")
    directory = Path(parser.parse_args(argv).out)
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise cli.UserError(f"{directory} is not empty: delete it, or choose another --out")
    for suffix, count in ("", 50_000), ("-val", 5000):
        datasets = sample_datasets(count, np.random.default_rng(count))
        for name, array in datasets.items():
            np.save(directory / f"{name}{suffix}.npy", array)
        trajectories = datasets["drives"].reshape(count, 2, 12)
        np.savez(directory / f"trajectories{suffix}.npz", trajectories, trajectories[:, :, -1])
    np.save(directory / "goals.npy", trajectories[:, :, -1])  # those of the validation set
    print(f"wrote {', '.join(sorted(path.name for path in directory.iterdir()))} to {directory}")


if __name__ == "__main__":
    main()
