"""A backbone with a fitted head, which labels new images or rows of features."""

import csv
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from libnbl.arrays import Floats
from libnbl.backbones import Backbone, BackboneSpec, backbone_for_saved_head
from libnbl.backbones.backbone import repays_conversion
from libnbl.backbones.encoder import Encoder
from libnbl.backbones.precision import encode_finite, native_precision
from libnbl.curves.targets import TARGETS
from libnbl.datasets import locate_input
from libnbl.datasets.images import Rendering
from libnbl.datasets.sequences import COLUMNS, sequences_in
from libnbl.datasets.unlabelled import NamedImages, named_features, named_images
from libnbl.decoding import decoded_batches
from libnbl.errors import InputError, some
from libnbl.files import expand_home
from libnbl.locations import Location, locate
from libnbl.machine import usable_cores
from libnbl.results.columns import Columns, columns_for
from libnbl.results.output_file import output_file
from libnbl.results.saved_head import SavedHead
from libnbl.results.summary import as_cell

_ROWS_PER_BATCH = 4096
_SCORES_PER_BATCH = 1 << 22
# Enough that their close calls fill one of the network's own batches.
_IMAGES_PER_BATCH = 64
_MOST_IMAGES_IN_FLOAT32 = 32


class Probe:
    """A frozen backbone with a head that was fitted on all labels. `Results.probe` loads one.

    Parameters
    ----------
    path : Path
        A saved head: one of the files in an output folder's `heads/`.
    trust_code : bool, default=False
        Allow the Python file that the head's backbone names to be run.

    Attributes
    ----------
    classes : list of str
        The labels, or tags, that it can give.
    notes : list of str
        What the last folder or table held that was not used, and whether this head stands in for a better one.
    unreadable : dict of str to str
        The cause for each image of the last call that could not be read.

    Examples
    --------
    >>> import libnbl
    >>> pixels = {"name": "pixels", "input_size": 8}
    >>> study = libnbl.Study(datasets=["digits"], backbones=[pixels], heads=["nb", "lr"], sizes=[50, 500], seeds=2)
    >>> results = libnbl.run(study, out="runs/digits", progress=False)
    >>> rows = results.features()[:3]
    >>> results.probe().predict(rows)["label"] == rows["label"]
    True
    """

    def __init__(self, path: Location, *, trust_code: bool = False, name: str = "", note: str | None = None) -> None:
        self.head, self.trust_code, self.name = SavedHead.load(locate(path)), trust_code, name or locate(path).stem
        self.classes: list[str] = self.head.about["classes"]
        self._lasting_notes = [note] if note else []
        self.notes: list[str] = list(self._lasting_notes)
        self.unreadable: dict[str, str] = {}
        self._encoders: dict[bool, Encoder] = {}

    def __repr__(self) -> str:
        return f"<Probe: {self.name}, {len(self.classes):,} {TARGETS[self.head.about['target']].noun}>"

    def predict(self, inputs: Any, *, top: int | None = None, accuracy: float | None = None) -> pa.Table:
        """Label images or rows of features.

        Parameters
        ----------
        inputs : list, array, table or path
            A list of images, each a path or a file's bytes; or rows of features, as an array, a data frame or a table;
            or the path of one image, a folder or a file, as `nbl predict` takes it.
        top : int, optional
            Give this many labels for each row: the next ones are `label_2`, `confidence_2` and so on.
        accuracy : float, optional
            Add the column `accepted`. Held-out rows show that the accepted rows are, together, at least this accurate.

        Returns
        -------
        pyarrow.Table
            A row for each input, in order, with its `label` and the `confidence` that this is right. For a path, the
            first column is `path`, and an unreadable image has a last row with nulls. In a list it raises `InputError`.
            For tags, a label is like `miner;rust`, and each tag has a column such as `probability_rust`.
            Either option adds `unfamiliar`, which marks the rows that are unlike any training row.
        """
        if isinstance(inputs, str | os.PathLike):
            return pa.concat_tables(self.batches(os.fspath(inputs), top=top, accuracy=accuracy))
        columns = columns_for(self.head, top, accuracy)
        inputs = inputs.to_pandas() if isinstance(inputs, pa.Table | pa.Array | pa.ChunkedArray) else inputs
        values, places = self._values(list(inputs) if isinstance(inputs, Iterator) else inputs)
        if values.dtype != object:
            return pa.concat_tables(self._label_features([values], places, "the input", columns))
        images = values.ravel()
        contents = (image if isinstance(image, bytes) else expand_home(image).read_bytes() for image in images)
        named = NamedImages(((str(row), each) for row, each in enumerate(contents)), len(images))
        tables = list(self._label_images(named, columns))
        if self.unreadable:
            names = {
                row: f"input {row}" if isinstance(images[int(row)], bytes) else images[int(row)]
                for row in self.unreadable
            }
            raise InputError(f"cannot read {some([f'{names[row]} ({why})' for row, why in self.unreadable.items()])}")
        return pa.concat_tables(tables).drop_columns("path").combine_chunks()

    def accepted_share(self, accuracy: float) -> float:
        """Give the share of new rows like the labelled ones that `predict` will accept at this accuracy."""
        return columns_for(self.head, accuracy=accuracy).acceptance[1]

    def write_csv(self, source: str | Path, output: str | Path, *, overwrite: bool = False, **options: Any) -> int:
        """Label a folder or a file as a stream, write a CSV file, and return the number of rows labelled.

        Without `overwrite`, only an earlier, unchanged output is replaced. The `options` are those of `predict`.
        """
        if (output := expand_home(output)).exists() and output.samefile(self._locate(os.fspath(source))[0]):
            raise InputError(f"--output {output} is the input")
        count = 0
        with (
            output_file(output, overwrite=overwrite) as partial,
            partial.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file)
            for number, batch in enumerate(self.batches(os.fspath(source), **options)):
                writer.writerows([batch.column_names] * (not number))
                writer.writerows(zip(*(map(_as_text, column.to_pylist()) for column in batch.columns), strict=True))
                count += len(batch) - batch["label"].null_count
        return count

    def export(self, output: str | Path, *, overwrite: bool = False) -> Path:
        """Write the preprocessing, the backbone and the head as one ONNX file, which needs only onnxruntime.

        The file's input `image` is an upright RGB picture of any size, as uint8 (height, width, 3). A head that was
        fitted on ready features takes `features`, one float32 row. The output `probabilities` has an entry for each
        class, in the order of the JSON list `classes` in the file's metadata. The file is tested before it is written.

        Parameters
        ----------
        output : str or Path
            The file to write.
        overwrite : bool, default=False
            Replace the file even if it is not an unchanged output of libnbl.

        Returns
        -------
        Path
            The file that was written.
        """
        from libnbl.results.export import check_exportable, feature_model, image_model

        with output_file(output := expand_home(output), overwrite=overwrite) as partial:
            try:
                check_exportable(self.head)
                if self.head.about["backbone"]:
                    model = image_model(self.head, self._backbone, lambda pixels: self._encoder()(pixels, "float32"))
                else:
                    model = feature_model(self.head)
            except InputError as error:
                raise InputError(f"cannot export {self.name}: {error}") from error
            partial.write_bytes(model.SerializeToString())
        return output

    def batches(self, source: str, *, top: int | None = None, accuracy: float | None = None) -> Iterator[pa.Table]:
        """Yield the predictions for a folder or a file, a few rows at a time. Unreadable images come last."""
        (path, has_images), about, columns = (
            self._locate(source),
            self.head.about,
            columns_for(self.head, top, accuracy),
        )
        if not has_images:
            names, table = named_features(path, about["columns"], about.get("feature_columns"))
            self.notes, self.unreadable = [*self._lasting_notes, *table.notes], {}
            start = 0
            for batch in self._label_features(table.features.scan(), table.others, path, columns):
                yield batch.add_column(0, "path", [names[start : (start := start + len(batch))]])
            return
        yield from self._label_images(named_images(path, about.get("image_column")), columns)

    def _locate(self, source: str) -> tuple[Path, bool]:
        return locate_input(source, expects_images=bool(self.head.about["backbone"]))

    def _values(self, inputs: Any) -> tuple[Any, dict[str, pa.ChunkedArray]]:
        """Give the input as an array of features or of images, and the columns that order any tokens."""
        given = set(getattr(inputs, "columns", ()))
        places = {name: pa.chunked_array([pa.array(inputs[name])]) for name in COLUMNS if name in given}
        if "features" in given:
            inputs = np.stack(inputs["features"])
        elif (columns := self.head.about["columns"]) and any(isinstance(name, str) for name in given - {*COLUMNS}):
            if absent := [name for name in columns if name not in given]:
                raise InputError(f"the input lacks the training file's columns {some(absent)}")
            inputs = inputs[columns]
        elif given:
            inputs = inputs[["path"]] if "path" in given else inputs.drop(columns=list(places))
        values = inputs if isinstance(inputs, np.ndarray) else np.asarray(inputs, object)
        if not values.size or isinstance(values.flat[0], str | bytes | os.PathLike):
            return values.astype(object), places
        try:
            return np.asarray(values.tolist() if values.dtype == object else values, np.float32), places
        except (TypeError, ValueError) as error:
            raise InputError("give images as paths or as the bytes of files, or else rows of numbers") from error

    def _label_features(
        self, blocks: Iterable[Floats], places: Mapping[str, Any], source: object, columns: Columns
    ) -> Iterator[pa.Table]:
        if not self.head.scorer.uses_sequences:
            size = min(_ROWS_PER_BATCH, _SCORES_PER_BATCH // len(self.classes))
            for block in blocks:
                yield from (columns.table(block[start : start + size], start) for start in range(0, len(block), size))
            return
        if not (sequences := sequences_in(places, source)):
            raise InputError(f"this head labels whole sequences, so {source} needs the columns sequence and position")
        order, lengths = np.concatenate(sequences), np.array(list(map(len, sequences)))
        yield columns.table(np.concatenate(list(blocks))[order], lengths=lengths).take(np.argsort(order))

    def _label_images(self, named: NamedImages, columns: Columns) -> Iterator[pa.Table]:
        """Yield a table for each batch of images, and a last one with only the paths of the unreadable ones."""
        encoder, recipe = self._encoder(named.count), self.head.about["backbone"]
        is_exact = named.count <= _MOST_IMAGES_IN_FLOAT32 or self.head.calibration is None
        precision = "float32" if is_exact else native_precision(encoder, recipe["precision"])
        self.notes = [*self._lasting_notes, *named.notes, *([f"The backbone {encoder.note}."] if encoder.note else [])]
        self.unreadable = {}
        for names, pixels in decoded_batches(
            named,
            self._backbone.preprocessing,
            max(encoder.batch_size, _IMAGES_PER_BATCH),
            usable_cores(),
            self.unreadable,
            keep_small=encoder.enlarges,
            rendering=Rendering(**recipe.get("rendering", {})),
        ):
            features = encode_finite(encoder, pixels, precision)
            # So the labels are those of float32, and of the exported file, on any hardware.
            if precision != "float32" and (is_close := self.head.is_close_call(features)).any():
                features[is_close] = encoder(pixels[is_close], "float32")
            yield columns.table(features).add_column(0, "path", [names])
        schema = columns.schema.insert(0, pa.field("path", pa.string()))
        yield pa.Table.from_pylist([{"path": name} for name in self.unreadable], schema)

    @cached_property
    def _backbone(self) -> Backbone:
        if not (recipe := self.head.about["backbone"]):
            raise InputError("this head was fitted on ready features, so it takes a feature table and not images")
        spec = BackboneSpec(**recipe["spec"])
        options = {"quantisation": recipe.get("quantisation", ""), "trust_code": self.trust_code}
        return backbone_for_saved_head(spec, recipe["preprocessing"], recipe["identity"], **options)

    def _encoder(self, images: int = 0) -> Encoder:
        """Load the backbone for so many images. Once it has been converted, it stays so."""
        convert = True in self._encoders or repays_conversion(self._backbone, images)
        if convert not in self._encoders:
            self._encoders = {convert: self._backbone.load(convert=convert)}
        return self._encoders[convert]


def _as_text(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else as_cell(str(cell))
