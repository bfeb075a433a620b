"""The Open Inference Protocol's messages, with its extension for binary tensors."""

import math
from collections.abc import Container, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from embedloom.data import Column
from embedloom.data.names import canonical
from embedloom.errors import InputError, listed
from embedloom.keys.convert import id_text

HEADER_LENGTH = "inference-header-content-length"
"""The HTTP header that says where a message's JSON ends and its binary tensors begin."""

_DTYPES = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
_ONE = [1]
_MOST_EMPTY_COLUMNS = 100
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


class InputTensor(msgspec.Struct, gc=False):
    """A column. Its first dimension is the rows, or 1 for a value that stands for every row."""

    name: str
    shape: list[Annotated[int, msgspec.Meta(ge=0)]]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = None


class RequestedOutput(msgspec.Struct):
    """An output to return."""

    name: str
    parameters: dict[str, Any] | None = None


class InferenceRequest(msgspec.Struct):
    """A request of the Open Inference Protocol."""

    inputs: list[InputTensor]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[RequestedOutput] | None = None


def read_inputs(
    request: InferenceRequest, binary: memoryview, lists: Container[str], most_rows: int
) -> dict[str, Any]:
    """Return the inputs as `Predictor.predict` takes them.

    Args:
        request: The message's JSON.
        binary: What follows the JSON.
        lists: The canonical names of the columns whose value in a row is a list.
        most_rows: A limit on the rows of a tensor that holds no data to show for them. All such
            tensors together may have 100 times as many.

    Raises:
        InputError: A tensor is not as its shape and datatype say.
    """
    columns: dict[str, Any] = {}
    empty_rows, most_empty_rows = 0, _MOST_EMPTY_COLUMNS * most_rows
    for tensor in request.inputs:
        data, is_new = tensor.data, tensor.name not in columns
        if (
            tensor.shape == _ONE
            and data
            and len(data) == 1
            and is_new
            and tensor.datatype in _DTYPES
        ):
            columns[tensor.name] = data[0]  # the commonest input, without the steps below
            continue
        size = tensor.parameters and tensor.parameters.get("binary_data_size")
        try:
            if not is_new:
                raise InputError("it is given twice")
            if tensor.datatype not in _DTYPES:
                raise InputError(f"its datatype must be one of {', '.join(_DTYPES)}")
            if len(tensor.shape) > 2 or (0 in tensor.shape and max(tensor.shape) > most_rows):
                raise InputError(f"its shape must be [rows] or [rows, length], not {tensor.shape}")
            if 0 in tensor.shape and (empty_rows := empty_rows + tensor.shape[0]) > most_empty_rows:
                raise InputError(f"the inputs have over {most_empty_rows:,} empty lists in all")
            if data is not None:
                values = _from_json(data, tensor.shape)
            elif type(size) is int and 0 <= size <= len(binary):
                values, binary = _from_binary(binary[:size], tensor.datatype), binary[size:]
            else:
                raise InputError("it has no data, nor a binary_data_size that the body holds")
            columns[tensor.name] = _shaped(values, tensor, canonical(tensor.name) in lists)
        except InputError as error:
            raise InputError(f"input {tensor.name!r}: {error}") from None
    if binary:
        raise InputError(f"{len(binary):,} bytes of the body belong to no input")
    return columns


def _from_json(data: list[Any], shape: list[int]) -> list[Any]:
    if len(shape) == 2 and data and type(data[0]) is list:
        if len(data) != shape[0] or any(type(r) is not list or len(r) != shape[1] for r in data):
            raise InputError(f"its data do not have the shape {shape}")
        return [value for row in data for value in row]
    return data


def _from_binary(data: memoryview, datatype: str) -> Any:
    if datatype == "BYTES":
        texts, place, joined = [], 0, bytes(data)
        while place < len(joined):
            start = place + 4
            place = start + int.from_bytes(joined[place:start], "little")
            texts.append(joined[start:place])
        if place > len(joined):
            raise InputError("its last text is cut off")
        return texts
    dtype = _DTYPES[datatype]
    if len(data) % dtype.itemsize:
        raise InputError(f"{len(data):,} bytes are no whole number of {datatype} values")
    values = np.frombuffer(data, dtype)
    # A narrow float stays one, so that the encoder can tell an id that has lost its digits.
    is_plain = len(values) == 1 and not (dtype.kind == "f" and dtype.itemsize < 8)
    return values.tolist() if is_plain else values.copy()


def _shaped(values: Any, tensor: InputTensor, is_list: bool) -> Any:
    if len(values) != math.prod(shape := tensor.shape):
        raise InputError(f"it has {len(values):,} values, and its shape is {shape}")
    if len(values) == 1:
        return values[0]
    if is_list and tensor.datatype == "BYTES" and shape[0] == len(values):
        return pa.array(map(id_text, values), pa.binary())  # A text for each row, not one list.
    if len(shape) == 1 or (shape[1] == 1 and not is_list):
        return values
    return [values[row * shape[1] : (row + 1) * shape[1]] for row in range(shape[0])]


def write_response(
    request: InferenceRequest, name: str, version: int, outputs: Mapping[str, np.ndarray]
) -> tuple[bytes, bytes | None]:
    """Return the answer's JSON, and its binary tensors if the request asks for any.

    Raises:
        InputError: The request names an output that there is not.
    """
    all_binary = (request.parameters or {}).get("binary_data_output")
    tensors: list[dict[str, Any]] = []
    binary = []
    for wanted in request.outputs or map(RequestedOutput, outputs):
        if (values := outputs.get(wanted.name)) is None:
            raise InputError(f"there is no output {wanted.name!r}, but {listed(outputs)}")
        if any(tensor["name"] == wanted.name for tensor in tensors):
            raise InputError(f"the output {wanted.name!r} is asked for twice")
        tensor = {"name": wanted.name, "datatype": _DATATYPES[values.dtype], "shape": values.shape}
        if (wanted.parameters or {}).get("binary_data", all_binary):
            binary.append(_as_binary(values))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(binary[-1])}})
        else:
            tensors.append(tensor | {"data": values.tolist()})
    answer = {"model_name": name, "model_version": str(version), "id": request.id or ""}
    return msgspec.json.encode(answer | {"outputs": tensors}), b"".join(binary) if binary else None


def _as_binary(values: np.ndarray) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, values))


def describe_input(column: Column) -> dict[str, Any]:
    """Return a column's entry in the model's metadata. Other datatypes are taken too."""
    if column.kind == "vector":
        return {"name": column.name, "datatype": "FP32", "shape": [-1, column.dim]}
    numbers = column.holds == "numbers" and column.kind == "id"
    datatype = "FP64" if column.is_number else "INT64" if numbers else "BYTES"
    return {"name": column.name, "datatype": datatype, "shape": [-1]}
