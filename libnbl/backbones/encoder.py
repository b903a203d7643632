"""What a loaded backbone does: it takes resized pixels and returns float32 features."""

from typing import NamedTuple, Protocol

from libnbl.arrays import Array, Floats, Tensor
from libnbl.backbones.backbone import Precision

# In one matrix product. Below this, launching kernels takes longer than a CPU's arithmetic.
LEAST_MULTIPLIES_FOR_A_GPU = 10**8


class Gpu(NamedTuple):
    """A GPU's model, torch's name for its `device`, and the bytes that a fit may take there; or else its `fault`."""

    model: str = ""
    device: str = ""
    fit_memory: int = 0
    fault: str = ""

    def note(self, name: str) -> str:
        """Tell the user why the GPU that they know by this name is left out."""
        return f"{name} is not used, because torch cannot compute on it: {self.fault}"


class Encoder(Protocol):
    """A backbone that is loaded in this process, on its GPU if it has one."""

    batch_size: int
    device_name: str
    # The library that computes, and a clause that says why, if that is not the one that was asked for.
    runtime: str
    note: str
    # Whether it would rather take small images as they are, and enlarge them itself.
    enlarges: bool
    # How many columns each of the backbone's outputs takes, in their order.
    widths: tuple[int, ...]

    def stage(self, pixels: Array) -> Tensor:
        """Return the pixels ready for a later call. Another thread may do this while the encoder computes."""

    def __call__(self, pixels: Tensor, precision: Precision) -> Floats:
        """Turn bytes (images, height, width, 3) into features (images, sum of widths), the outputs side by side."""

    def fast_precisions(self) -> list[Precision]:
        """Return the low precisions that this hardware computes natively, best first."""

    def use_threads(self, count: int) -> None:
        """Compute with this many threads in later calls. The process's own setting is restored after each."""
