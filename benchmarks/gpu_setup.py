"""The first step of `make gpu`: says what this environment lacks, and how to get it."""

import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"

# Words of CUDA's errors, and what they mean for a build of torch.
MISMATCHES = {
    "is too old": "This machine's driver is too old for it",
    "driver version is insufficient": "This machine's driver is too old for it",
    "forward compatibility": "This machine's driver is too old for it",
    "no kernel image": "It has no code for this card, which is too old or too new",
}
ANOTHER_BUILD = (
    "Choose a build at https://pytorch.org/get-started/, for a CUDA version no higher than "
    "nvidia-smi shows; CUDA 12.6 also serves a V100. Install it, then run "
    "`make gpu PYTHON=/that/environment/bin/python`."
)


def missing_packages() -> list[str]:
    """Those that lossfleet and the tests of devices need, and that are not installed."""
    requirements = tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]
    missing = []
    for requirement in [*requirements, "pytest"]:
        name = re.split(r"[^\w.-]", requirement)[0]
        try:
            importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            missing.append(name)
    return missing


def why_cuda_fails() -> str | None:
    """None if torch can compute on a GPU."""
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return f"This needs a GPU, and torch {torch.__version__} is a CPU build. {ANOTHER_BUILD}"
    try:
        # `torch.cuda.is_available()` hides the cause, and is true for a card that cannot be used.
        torch.ones(2, device="cuda").sum().item()
    except RuntimeError as error:
        build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda}"
        for words, meaning in MISMATCHES.items():
            if words in str(error):
                return f"The GPU cannot run {build}. {meaning}. {ANOTHER_BUILD}\n\n{error}"
        return f"This needs a GPU, and {build}, cannot use one: {error}"
    return None


def main() -> None:
    if missing := missing_packages():
        sys.exit(f"This needs more packages: {sys.executable} -m pip install {' '.join(missing)}")
    sys.exit(why_cuda_fails())


if __name__ == "__main__":
    main()
