"""The formats of files of rows, by their suffixes."""

from pathlib import PurePath

# In the order in which one is preferred to a copy of it in another.
FORMATS = {
    ".parquet": "arrow",
    ".arrow": "arrow",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    ".txt": "text",
}
PACKED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
NAMES = "JSON Lines, JSON, CSV, TSV, Parquet, Arrow, a workbook or .txt"


def unpacked_name(name: str) -> PurePath:
    path = PurePath(name)
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


def suffix_of(name: str) -> str:
    """That of rows.csv.gz is .csv."""
    return unpacked_name(name).suffix.lower()


def holds_rows(name: str) -> bool:
    return suffix_of(name) in FORMATS or name.lower().endswith(".zip")
