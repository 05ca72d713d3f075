"""Writes a CSV file again as people and programs save it."""

import csv
import datetime
import gzip
import io
import json
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

Rows = list[list[str]]


def flights(source: str, every: int) -> Rows:
    """Some of the flights, with a date, a fraction and an accent, which the data set lacks."""
    with gzip.open(source, "rt") as file:
        header, *rows = csv.reader(file)
    more = [[*row, row[18][:10], f"{int(row[15]) * 1.609:.2f}", f"{row[13]} café €"] for row in rows[::every]]
    return [[*header, "date", "km", "note"], *more]


def text(rows: Rows, separator: str = ",", end: str = "\n") -> str:
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=end).writerows(rows)
    return out.getvalue()


def write_all(rows: Rows, folder: Path) -> None:
    header, clean = rows[0], text(rows)

    def respelled(column: str, spell: Callable[[str], str], of: Rows = rows) -> Rows:
        at = header.index(column)
        return [header, *([*row[:at], spell(row[at]), *row[at + 1 :]] for row in of[1:])]

    def dated(form: str) -> Rows:
        return respelled("date", lambda day: datetime.date.fromisoformat(day).strftime(form))

    def german(number: str) -> str:
        return f"{float(number):,.2f}".translate(str.maketrans(",.", ".,"))

    options = pyarrow.csv.ConvertOptions(null_values=["NA"], strings_can_be_null=True)
    table = pyarrow.csv.read_csv(io.BytesIO(clean.encode()), convert_options=options)
    records = [json.dumps(record, default=str) for record in table.to_pylist()]
    padding = [""] * (len(header) - 1)
    files = {
        "clean": clean.encode(),
        "bom": clean.encode("utf-8-sig"),
        "utf-16": text(rows, "\t", "\r\n").encode("utf-16"),
        "utf-16-be": f"\ufeff{clean}".encode("utf-16-be"),
        "windows-1252": clean.encode("cp1252"),
        "crlf": text(rows, end="\r\n").encode(),
        "cr": text(rows, end="\r").encode(),
        "bars": text(rows, "|").encode(),
        "hinted": f"sep=;\n{text(rows, ';')}".encode(),
        "spaced": clean.replace(",", ", ").encode(),
        "empty-for-na": text([["" if value == "NA" else value for value in row] for row in rows]).encode(),
        "decimal-commas": text(respelled("km", lambda km: km.replace(".", ","))).encode(),
        "thousands": text(respelled("km", lambda km: f"{float(km):,.2f}")).encode(),
        "german": text(respelled("km", german, dated("%d.%m.%Y")), ";", "\r\n").encode("cp1252"),
        "american": text(dated("%-m/%-d/%Y")).encode(),
        "british": text(dated("%d/%m/%Y")).encode(),
        "month-names": text(dated("%b %d, %Y")).encode(),
        "headers": text([[f" {name.upper()} " for name in header], *rows[1:]]).encode(),
        "empty-rows": text([[], *rows[:9], [], ["", *padding], *rows[9:], ["", *padding]]).encode(),
        "title": f"Flights from New York, 2013\n\n{clean}".encode(),
        "padded-title": text([["Flights", *padding], *rows], ";").encode(),
        "trailing-separators": text([[*row, ""] for row in rows]).encode(),
        "joined": (text(rows[:99]) + text([header, *rows[99:]])).encode(),
        "gzip": gzip.compress(clean.encode()),
        "zstd": pa.compress(clean.encode(), "zstd", asbytes=True),
        "json-lines": "\n".join(records).encode(),
        "json-array": json.dumps([json.loads(record) for record in records], indent=1).encode(),
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    pyarrow.parquet.write_table(table, folder / "parquet")
