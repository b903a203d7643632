"""The head that guides the choice of labels. It is the quick part of `auto`, since someone waits for every fit."""

from dataclasses import replace

from libnbl.arrays import Floats
from libnbl.heads import Auto, NamedAuto, SemiSupervised
from libnbl.heads.calibrated import Member
from libnbl.heads.calibration import HeldOut
from libnbl.heads.discriminant import discriminant_member
from libnbl.heads.labels import Labels
from libnbl.heads.pool import Pool

_COMPONENTS = 160
# With more labels than this, semi adds little and takes most of the time.
_MOST_LABELS_FOR_SEMI = 500


class Guide(Auto):
    """Blends lda with semi, or uses lda alone once there are many labels."""

    def _member_with(self, pool: Pool, inputs: Floats, labels: Labels, held_out: HeldOut) -> Member:
        discriminant = discriminant_member(inputs, labels, held_out)
        if len(inputs) > _MOST_LABELS_FOR_SEMI:
            return discriminant
        members = {"semi": SemiSupervised._member_with(self, pool, inputs, labels, held_out), "lda": discriminant}
        return self._blended(members, held_out, max(0, 1 - len(inputs) / len(pool.coordinates)))


class NamedGuide(NamedAuto, Guide):
    """Adds the class names to the `Guide`."""


def narrowed(pool: Pool) -> Pool:
    """Keep only the pool's leading components, on which a fit is several times quicker."""
    arrays = ("basis", "variances", "coordinates", "smoothed")
    return replace(pool, **{name: getattr(pool, name)[..., :_COMPONENTS].copy() for name in arrays})
