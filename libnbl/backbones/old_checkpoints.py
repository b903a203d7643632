"""Reads the format that `torch.save` wrote before torch 1.6, in which MoCo and many other networks were published.

torch now opens it only with `weights_only=False`, which runs whatever the file names. Its loader also builds tensors
on memory that the file has yet to fill, and may never fill. So here the pickle is read into inert records, without
importing or calling anything that it names, and tensors are made afterwards, from bytes that the file really has.

The file is five pickles: a magic number, a version, a description of the machine, the saved object, and the keys of its
storages. Each storage follows, as a count of elements in 8 bytes and then the elements, all little-endian.
"""

import io
import pickle
from pathlib import Path
from typing import IO, Any

import torch

_MAGIC_NUMBER, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_ELEMENT_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class _Record:
    """Stands for a call that the pickle asks for. It keeps the arguments, and drops whatever else it is given."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> "_Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __call__(self, *arguments: Any) -> "_Record":
        return _Record()

    def __setstate__(self, state: Any) -> None:
        """Ignore the attributes, which pickle would otherwise set."""

    def __setitem__(self, key: Any, value: Any) -> None:
        """Ignore an entry of a mapping."""

    def extend(self, items: Any) -> None:
        """Ignore the items of a sequence."""


class _Tensor(_Record):
    """Its arguments are a storage, an offset, a shape and strides."""


class _Parameter(_Record):
    """Its first argument is a tensor."""


class _TensorWithAttributes(_Record):
    """Its third argument has the arguments of a tensor."""


class _Storage(_Record):
    """Its arguments are a key, and the offset at which it starts in the elements that have that key."""


class _Dictionary(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """Ignore the attributes, which could otherwise hide the methods."""


_STAND_INS: dict[str, type] = {
    "OrderedDict": _Dictionary,
    "AttributeDict": _Dictionary,
    "_rebuild_tensor": _Tensor,
    "_rebuild_tensor_v2": _Tensor,
    "_rebuild_parameter": _Parameter,
    "_rebuild_parameter_with_state": _Parameter,
    "_rebuild_from_type_v2": _TensorWithAttributes,
}


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 saved raw bytes as text.
        self.element_types: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str, /) -> Any:
        return name if name in _ELEMENT_TYPES else _STAND_INS.get(name, _Record)

    def persistent_load(self, saved: Any, /) -> Any:
        if saved[0] != "storage":  # It is the class of a module, with its source.
            return _Record
        _, kind, key, _device, _count, view = saved
        self.element_types.setdefault(key, _ELEMENT_TYPES[kind])
        return _Storage(key, view[1] if view else 0)


def is_old_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return _MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def read_old_checkpoint(path: Path) -> dict[Any, Any]:
    """Return the saved dictionary. Only its tensors, plain values and inner dictionaries have a meaning.

    Raises `pickle.UnpicklingError` if an object such as a whole module was saved, and `ValueError` for a damaged file.
    """
    try:
        with path.open("rb") as file:
            if [_Reader(file).load() for _ in range(3)][:2] != [_MAGIC_NUMBER, _VERSION]:
                raise ValueError("its version is unknown")
            saved = (reader := _Reader(file)).load()
            size = path.stat().st_size
            storages = {key: _read_storage(file, reader.element_types[key], size) for key in _Reader(file).load()}
        if isinstance(saved, dict):
            _make_tensors(saved, storages)
            return saved
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"it is damaged or cut short ({error})") from error
    raise pickle.UnpicklingError("it holds no dictionary")


def _read_storage(file: io.BufferedReader, element_type: torch.dtype, file_size: int) -> torch.Tensor:
    length = int.from_bytes(file.read(8), "little") * element_type.itemsize
    if length > file_size - file.tell():
        raise EOFError("a tensor ends after the file does")
    elements = torch.empty(length, dtype=torch.uint8, device="cpu")
    if file.readinto(elements.numpy().data) != length:
        raise EOFError("the file shrank while it was read")
    return elements.view(element_type) if length else torch.empty(0, dtype=element_type, device="cpu")


def _make_tensors(saved: dict[Any, Any], storages: dict[str, torch.Tensor]) -> None:
    """Replace each record of a tensor in these nested dictionaries, which may contain one another."""
    left, seen = [saved], {id(saved)}
    while left:
        for key, value in (entries := left.pop()).items():
            if isinstance(value, _Parameter):
                value = value.arguments[0]
            if isinstance(value, _TensorWithAttributes) and value.arguments[0] is _Tensor:
                value = _Tensor(*value.arguments[2])
            if isinstance(value, _Tensor):
                storage, offset, shape, strides = value.arguments[:4]
                name, start = storage.arguments
                # Unlike `set_`, this refuses a view that reaches beyond the storage.
                entries[key] = storages[name].as_strided(shape, strides, start + offset)
            elif isinstance(value, dict) and id(value) not in seen:
                seen.add(id(value))
                left.append(value)
