"""Which rows of a table that was filled in batch by batch are a random sample of the images."""

from collections.abc import Sequence
from typing import NamedTuple

STATUS = "nbl_status"
# In a dataset's column `picked`, a random pick that the user saw and gave no label.
PASSED_OVER = "passed over"


class Entry(NamedTuple):
    """What a table says of one image. Each field is empty where the table says nothing.

    `picked` is random or model. The labelling page sets `status` to labelled, skipped or checked.
    """

    label: str = ""
    status: str = ""
    picked: str = ""

    @property
    def is_skipped(self) -> bool:
        return not self.label and self.status == "skipped"

    @property
    def is_waiting(self) -> bool:
        """Whether a label was asked for, and there has been no answer."""
        return bool(self.picked) and not self.label and not self.is_skipped


def how_picked(entries: Sequence[Entry]) -> list[str]:
    """Give each row of a table its value of `picked`, or the empty string where the table does not tell.

    A random pick is `PASSED_OVER` if it was skipped, or left empty above a label that was typed in. Other empty rows
    have not been reached yet. A label that was added by hand to a table that began as a batch, as when more examples
    of a rare class are sought, is no random pick, so it counts as a model's.
    """
    last_typed = max((place for place, entry in enumerate(entries) if entry.label and not entry.status), default=-1)
    began_as_batch = any(entry.picked for entry in entries[:1]) and any(entry.picked == "random" for entry in entries)

    def how(place: int, entry: Entry) -> str:
        if entry.label:
            return entry.picked or ("model" if began_as_batch and entry.status != "checked" else "")
        return PASSED_OVER if entry.picked == "random" and (entry.is_skipped or place < last_typed) else ""

    return [how(place, entry) for place, entry in enumerate(entries)]
