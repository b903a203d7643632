"""The work of the paper's simulation: how many rows a head needs on a Gaussian mixture."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any, ClassVar

import pyarrow as pa

from libnbl.cache.shelf import Shelf
from libnbl.cache.versions import FITTING_VERSION
from libnbl.config.keys import Simulation
from libnbl.config.study import Study
from libnbl.curves.fitting import Outcome
from libnbl.engine.fits import fit_cost
from libnbl.engine.planning import check_fit_count
from libnbl.engine.work import Cost, Work
from libnbl.hashing import digest_values
from libnbl.heads.head import Head
from libnbl.heads.naive_bayes import NaiveBayes
from libnbl.papers.convergence import SEARCH_VERSION, GrowingSample
from libnbl.papers.mixture import Mixture

_CELL = {"classes": pa.int64(), "dimension": pa.int64(), "head": pa.string(), "seed": pa.int64()}
_FOUND = {"m_converged": pa.int64(), "unconverged_fits": pa.int64()}
_FITS_PER_SEARCH = 12


@dataclass(frozen=True)
class Search(Work):
    """A search for the number of rows with which one head comes near the Bayes error."""

    mixture: Mixture
    head: Head
    settings: Simulation

    name, activity = "search", "Simulating"
    schema = pa.schema(_FOUND)
    tables: ClassVar = {"simulation": pa.schema(_CELL | _FOUND | {"failure": pa.string()})}

    @classmethod
    def for_study(cls, study: Study, cache: Shelf) -> Iterator[Work]:
        settings = study.simulation
        assert settings, "only a study with a simulation has searches"
        mixtures = [
            Mixture(*shape) for shape in product(sorted(set(settings.classes)), sorted(set(settings.dimensions)))
        ]
        check_fit_count(len(mixtures) * len(study.heads) * study.seeds)
        heads, goal = (
            {head.label: study.make_head(head) for head in study.heads},
            (settings.tolerance, settings.test_rows),
        )
        for mixture, (label, head), seed in product(mixtures, heads.items(), range(study.seeds)):
            key = digest_values(asdict(mixture), head.identity(), seed, goal, SEARCH_VERSION, FITTING_VERSION)
            yield cls(key, cache / "searches", asdict(mixture) | {"head": label, "seed": seed}, mixture, head, settings)

    @classmethod
    def describe(cls, study: Study) -> dict[str, Any]:
        goal = study.model_dump()["simulation"]
        goal = {"tolerance": goal["tolerance"], "test_rows": goal["test_rows"], "version": SEARCH_VERSION}
        return {
            "simulation": {
                "goal": goal,
                "heads": {head.label: study.make_head(head).identity() for head in study.heads},
            }
        }

    def cost(self, design: None, width: int) -> Cost:
        classes, dimension, test_rows = self.mixture.classes, self.mixture.dimension, self.settings.test_rows
        rows = classes * (5 if isinstance(self.head, NaiveBayes) else 2 * dimension)
        # Three copies of a sample that has overshot twice, and the test rows.
        memory = 4 * dimension * (6 * rows + 3 * test_rows)
        return Cost(_FITS_PER_SEARCH * fit_cost(self.head, rows, dimension, classes, test_rows).seconds, memory)

    def run(self, evaluation: None) -> Outcome:
        growing = GrowingSample(self.head, self.mixture, self.cell["seed"], self.settings.test_rows)
        found = growing.rows_to_converge(self.settings.tolerance)
        return {"m_converged": found, "unconverged_fits": growing.unconverged_fits}
