"""What the final fits' held-out predictions say about a dataset: row by row, and about its labels as a sample."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from libnbl.curves.acceptance import Acceptance
from libnbl.curves.fitting import Outcome
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.engine.data.picking import WITHHELD
from libnbl.results.saved_head import unpack_table


@dataclass(frozen=True)
class FinalFits:
    """One dataset's final fits that succeeded, by backbone and head. The first is the chosen pair's."""

    data: PreparedDataset
    outcomes: Mapping[tuple[str, str], Outcome]

    def predictions(self, rows: pa.Table) -> pa.Table:
        """Join the first fit's predictions to the dataset's part of `rows.parquet`, likeliest wrong labels first."""
        found = unpack_table(next(iter(self.outcomes.values()))["rows"])
        table = rows[: len(found)].select(["path", "label"])
        for name in ("predicted", "confidence", "suspect", "label_probability"):
            table = table.append_column(name, found[name])
        table = table.append_column("row", pa.array(np.arange(len(table))))
        table = table.sort_by([("suspect", "descending"), ("label_probability", "ascending")])
        return table.add_column(0, "dataset", rows["dataset"][: len(table)])

    def about(self, pair: tuple[str, str]) -> dict[str, Any]:
        """Give what a saved head keeps of the held-out rows. Labels that are no random sample support no accuracy."""
        no_evidence = {"acceptance": asdict(Acceptance([], [], [])), "withheld": self.withheld}
        about = dict(json.loads(self.outcomes[pair]["about"]))
        if self.data.passed_over and "acceptance" in about:
            about["acceptance"] = asdict(Acceptance(**about["acceptance"]).allowing_for(self.data.passed_over))
        return about | (no_evidence if self.withheld else {})

    @property
    def withheld(self) -> str | None:
        """Why no error may be stated, if so. Any head on the chosen backbone may notice that the labels are biased."""
        chosen = next((backbone for backbone, _ in self.outcomes), None)
        biases = [outcome["bias"] for (backbone, _), outcome in self.outcomes.items() if backbone == chosen]
        return self.data.withheld or next((WITHHELD[bias] for bias in biases if bias), None)
