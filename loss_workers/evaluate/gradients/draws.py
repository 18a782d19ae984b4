"""One draw of `Perturbed`. Each is a unit of its own, and the trainer averages their outputs."""

from ....protocol.plans import noise_key
from ..sample import Sample


def add_noise(sample: Sample, draw: int) -> None:
    """Moves each of the sample's arrays that came with noise."""
    arrays = sample.arrays
    for key, array in arrays.items():
        if (noise := arrays.get(noise_key(key))) is not None:
            # The chunk's own memory stays as it is, for the sample's other draws.
            arrays[key] = moved = array.copy()
            moved += noise[draw]
