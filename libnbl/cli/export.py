"""`nbl export`."""

from pathlib import Path

import libnbl
from libnbl.cli.parameters import Flag
from libnbl.errors import printable


def export(
    folder: Path,
    /,
    *,
    output: Path,
    dataset: str | None = None,
    backbone: str | None = None,
    head: str | None = None,
    overwrite: Flag = False,
    trust_code: Flag = False,
) -> int:
    """Write a study's chosen backbone and head as one ONNX file, which needs only onnxruntime.

    Parameters
    ----------
    folder
        The study's output folder.
    output
        The .onnx file to write.
    dataset
        The dataset whose head to use. It is needed only if the study has several.
    backbone
        A backbone of the study to use in place of the one that the study chose.
    head
        A head (classifier) of the study to use in place of the one that the study chose.
    overwrite
        Replace the output file even if libnbl did not write it, or you have changed it since.
    trust_code
        Run the Python file that the head's backbone names. Pass it only for a folder that you trust.
    """
    probe = libnbl.load(folder).probe(dataset, backbone, head, trust_code=trust_code)
    written = probe.export(output, overwrite=overwrite)
    line = f"Exported {probe.name}: {written} ({written.stat().st_size / 1e6:,.1f} MB)"
    print(*map(printable, [line, *probe.notes]), sep="\n")
    return 0
