"""The loader of the MLflow models. Logged models import this module by name, so it must not move."""

import base64
import sys
from pathlib import Path
from typing import Any

import numpy as np

from libnbl.errors import InputError
from libnbl.results.probe import Probe


class Model:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def predict(self, model_input: Any, params: object = None) -> Any:
        """Take images or rows of features, and return a data frame of label and confidence."""
        inputs = [model_input] if isinstance(model_input, str | bytes) else model_input
        if self.probe.head.about["backbone"] and "mlflow.pyfunc.scoring_server.app" in sys.modules:
            inputs = list(map(_sent_image, np.asarray(inputs, object).ravel()))
        return self.probe.predict(inputs).to_pandas()


def _sent_image(value: Any) -> bytes:
    """Return the image in a request to a server. Text is never taken as the path of one of the server's own files.

    MLflow decodes base64 in some of its request formats, and leaves it in others.
    """
    try:
        return base64.b64decode(value.replace(b"\n", b"") if isinstance(value, bytes) else value, validate=True)
    except (TypeError, ValueError) as error:
        if isinstance(value, bytes):
            return value
        raise InputError("send each image as the bytes of its file, in base64") from error


def _load_pyfunc(path: str) -> Model:
    """`mlflow.pyfunc.load_model` calls this."""
    return Model(Probe(Path(path)))
