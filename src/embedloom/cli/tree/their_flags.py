"""What TorchEasyRec's flags for retrieval mean here."""

from pathlib import Path

from embedloom.errors import InputError

_WRITERS = {"csvwriter": ".csv", "parquetwriter": ".parquet"}


def refuse_maxcompute(paths: list[str], types: list[str]) -> None:
    urls = [path for path in paths if "://" in path]
    if any(text.lower().startswith("odps") for text in (*urls, *types)):
        raise InputError("MaxCompute (odps://) is not supported: export the table to Parquet")


def output_file(path: Path, data: list[str], writer: str) -> Path:
    """TorchEasyRec names a folder, and writes parts in the input's format unless told another."""
    from embedloom.data.files import find_files

    if path.suffix in (".parquet", ".csv", ".tsv", ".jsonl"):
        return path
    if writer and writer.lower() not in _WRITERS:
        raise InputError(f"--writer_type is CsvWriter or ParquetWriter, not {writer!r}")
    is_text = {".csv", ".tsv"} & set(Path(find_files(data)[0].path).suffixes)
    return path / f"part-0{_WRITERS.get(writer.lower(), '.csv' if is_text else '.parquet')}"


def trace_file(output: Path) -> Path:
    """Readers of the output's folder pass over a name that begins with `_`."""
    return output.with_name(f"_{output.name}.trace.json")
