"""Unlabelled rows, prepared once for all the fits that learn from them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import Matrix, mapped
from libnbl.heads.transform import InputTransform, unit_rows

# More rows add little, and the cap keeps an exact neighbour search at a fixed cost.
MOST_ROWS = 30_000
_COMPONENTS, _GRAPH_COMPONENTS = 384, 256
_NEIGHBOURS = 10
_SPREAD, _SPREADING_STEPS = 0.7, 8
_SEARCH_BLOCK, _GROUP_SIZE = 512, 16


@dataclass(frozen=True)
class Pool:
    """The rows in their leading principal components, as they are and `smoothed` over a neighbour graph.

    A row's coordinates are (transform(row) - mean) @ basis, and `variances` are theirs.
    """

    transform: InputTransform
    mean: Floats
    basis: Floats
    variances: Floats
    coordinates: Floats
    smoothed: Floats
    links: sparse.csr_array

    @classmethod
    def of(cls, *parts: Floats) -> "Pool":
        """Build the pool of all these arrays' rows, or of a seeded sample if they are too many."""
        kept = cls.thinned(np.arange(sum(map(len, parts))))
        starts = np.cumsum([0, *map(len, parts)])
        inputs = np.concatenate(
            [
                part[kept[(start <= kept) & (kept < start + len(part))] - start]
                for part, start in zip(parts, starts, strict=False)
            ]
        )
        transform = InputTransform.centring(inputs)
        inputs = transform(inputs)
        mean = inputs.mean(axis=0)
        inputs -= mean
        basis, variances = _principal_components(inputs)
        coordinates = inputs @ basis
        unsmoothed = cls(transform, mean, basis, variances, coordinates, coordinates, None)

        links = unsmoothed._nearest(coordinates)
        links.setdiag(0)
        links = links + links.T
        scale = sparse.diags_array(1 / np.sqrt(np.maximum(links.sum(axis=1), 1e-12)))
        links = (scale @ links @ scale).astype(coordinates.dtype)
        smoothed = coordinates
        for _ in range(_SPREADING_STEPS):
            smoothed = _SPREAD * (links @ smoothed) + (1 - _SPREAD) * coordinates
        return replace(unsmoothed, smoothed=smoothed, links=links.tocsr())

    @staticmethod
    def thinned(rows: Integers) -> Integers:
        """Return the row numbers in order, or a seeded sample of them if they are too many."""
        return np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])

    def project(self, inputs: Matrix) -> Matrix:
        """Return the coordinates of transformed rows."""
        return mapped(inputs, partial(_coordinates, self.mean, self.basis))

    def smooth(self, coordinates: Floats) -> Floats:
        """Return these coordinates smoothed with those of their neighbours in the pool."""
        links = self._nearest(coordinates)
        around = (links @ self.smoothed) / np.maximum(links.sum(axis=1), 1e-12)[:, None]
        return np.asarray(_SPREAD * around + (1 - _SPREAD) * coordinates)

    def with_rows(self, features: Floats) -> "Pool":
        """Return the pool with a few more rows, without building the graph again."""
        coordinates = self.project(self.transform(features))
        smoothed = self.smooth(coordinates)
        return replace(
            self, coordinates=np.vstack([self.coordinates, coordinates]), smoothed=np.vstack([self.smoothed, smoothed])
        )

    def normalised_cut(self, classes: Integers, class_count: int) -> float:
        """Return the share of a class's links that leave it, averaged over the classes. An empty class counts 1."""
        starts = np.repeat(classes[: self.links.shape[0]], np.diff(self.links.indptr))
        inside = np.bincount(starts, self.links.data * (starts == classes[self.links.indices]), class_count)
        return float(1 - np.mean(inside / (np.bincount(starts, self.links.data, class_count) + 1e-12)))

    def _nearest(self, coordinates: Floats) -> sparse.csr_array:
        """Return cubed cosines to each row's nearest pool rows, partly whitened so that no few directions decide."""
        scale = 1 / np.sqrt(self.variances[:_GRAPH_COMPONENTS] + (self.variances.mean() or 1))
        queries, known = (unit_rows(each[:, :_GRAPH_COMPONENTS] * scale) for each in (coordinates, self.coordinates))
        count = min(_NEIGHBOURS + 1, len(known))  # One of them may be the row itself.
        nearest = np.empty((len(queries), count), np.intp)
        cosines = np.empty(nearest.shape, known.dtype)
        for start in range(0, len(queries), _SEARCH_BLOCK):
            block = slice(start, start + _SEARCH_BLOCK)
            all_cosines = queries[block] @ known.T
            nearest[block] = _largest(all_cosines, count)
            cosines[block] = np.take_along_axis(all_cosines, nearest[block], axis=1)
        starts = np.arange(0, nearest.size + 1, count)
        return sparse.csr_array(
            (np.maximum(cosines, 0).ravel() ** 3, nearest.ravel(), starts), (len(queries), len(known))
        )


def _largest(values: Floats, count: int) -> Integers:
    """Return the columns of each row's `count` largest values, in any order.

    They all lie in the `count` groups of columns with the largest maxima, which are much quicker to find.
    """
    rows, groups = len(values), values.shape[1] // _GROUP_SIZE
    if groups <= 4 * count:
        return np.argpartition(values, -count, axis=1)[:, -count:]
    grouped = groups * _GROUP_SIZE
    best = np.argpartition(values[:, :grouped].reshape(rows, -1, groups).max(axis=1), -count, axis=1)[:, -count:]
    members = (best[:, :, None] + np.arange(0, grouped, groups)).reshape(rows, -1)
    columns = np.hstack([members, np.tile(np.arange(grouped, values.shape[1]), (rows, 1))])
    chosen = np.argpartition(np.take_along_axis(values, columns, axis=1), -count, axis=1)[:, -count:]
    return np.take_along_axis(columns, chosen, axis=1)


def _coordinates(mean: Floats, basis: Floats, inputs: Floats) -> Floats:
    coordinates = inputs @ basis
    coordinates -= mean @ basis  # The inputs are nearly centred already, so this loses no digits.
    return coordinates.astype(basis.dtype, copy=False)


def _principal_components(centred: Floats) -> tuple[Floats, Floats]:
    """Return the directions as columns and their variances, largest first, from the smaller Gram matrix."""
    rows, width = centred.shape
    squares, vectors = np.linalg.eigh(centred.T @ centred if width <= rows else centred @ centred.T)
    kept = max(1, min(_COMPONENTS, np.count_nonzero(squares > 1e-6 * squares[-1])))
    squares, vectors = np.maximum(squares[::-1][:kept], 0), vectors[:, ::-1][:, :kept]
    basis = vectors if width <= rows else unit_rows(vectors.T @ centred).T
    return np.ascontiguousarray(basis), squares / rows
