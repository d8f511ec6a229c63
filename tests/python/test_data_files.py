"""Each format, packing and encoding gives the rows that were written, or says why not."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import random
import zipfile
from collections import Counter

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from reading import lines, read, texts
from trimtab.data import json_window, workbook_rows
from trimtab.errors import InputError
from trimtab.host.files import read_json_object, read_text

ROWS = [
    {"prompt": "Où est le café, s'il vous plaît?", "completion": '“Là” – 5 € "net"'},  # noqa: RUF001
    {"prompt": "two\nlines\t/", "completion": "007"},
    {"prompt": "Größe", "completion": "2024-03-01"},
]
FRAME = pd.DataFrame(ROWS, index=[7, 3, 5])


@pytest.fixture
def saved(tmp_path):
    def rows_of(name, content, notes=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(tmp_path / name, notes)

    return rows_of


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def workbook(hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


TABLE = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
FORMATS = {
    "jsonl": lines(*ROWS).encode(),
    "json": FRAME.to_json().encode(),
    "csv": FRAME.to_csv(index=False).encode("cp1252"),
    "txt": FRAME.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "parquet": FRAME.to_parquet(index=False),
    "xlsx": workbook(rows=TABLE),
}
PACKINGS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_in_each_packing(saved, suffix):
    name, data = f"rows.{suffix}", FORMATS[suffix]
    assert saved(name, data) == ROWS
    assert saved("rows.zip", zipped({name: data, f"__MACOSX/._{name}": "\0"})) == ROWS
    for packed, pack in PACKINGS.items():
        assert saved(name + packed, pack(data[:20]) + pack(data[20:])) == ROWS
        with pytest.raises(InputError, match=f"{name}{packed} cannot be unpacked"):
            saved(name + packed, pack(data)[:-5])
    assert saved(f"{name}.gz", data) == saved(name, gzip.compress(data)) == ROWS  # misnamed


def test_a_zip_archive_lists_its_files_and_never_joins_splits(saved):
    notes = Counter()
    files = {"b.jsonl": lines(*ROWS[1:]), "a.jsonl": lines(ROWS[0]), "notes.txt": "a"}
    assert saved("rows.zip", zipped(files), notes) == ROWS
    assert {"file read, b.jsonl in rows.zip", "file skipped, notes.txt in rows.zip"} < set(notes)
    with pytest.raises(InputError, match=r"more than one split, as in train\.csv and test\.csv"):
        saved("rows.zip", zipped({"train.csv": "text\na", "test.csv": "text\nb"}))


def test_a_bomb_is_refused_before_its_first_row(saved):
    rows = b'{"text": "a"}\n' * 2**16
    for name, data in {
        "a.jsonl.gz": gzip.compress(rows) * 1000,
        "a.zip": zipped({"a.jsonl": rows * 150}),
        "a.parquet": pd.DataFrame({"text": ["a" * 2**20 * 70]}).to_parquet(compression="zstd"),
    }.items():
        with pytest.raises(InputError, match=f"{name} unpacks to more than the limit"):
            saved(name, data)


LAYOUTS = {
    **{orient: FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "records")},
    "table": FRAME.to_json(orient="table", index=False),
    "split, indented": FRAME.to_json(orient="split", index=False, indent=2),
    "lists": json.dumps(FRAME.to_dict("list")),
    "data": json.dumps({"data": ROWS}),
    "among others": json.dumps({"v": 1, "by": [{"name": "a"}], "rows": ROWS, "z": {}}, indent=1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_inside_one_object(saved, monkeypatch, layout):
    assert saved("rows.json", LAYOUTS[layout]) == ROWS
    # They stream: the whole is longer than a row may be, and the window is tiny.
    monkeypatch.setattr(json_window, "LONGEST_ROW", 150)
    monkeypatch.setattr(json_window, "_CHUNK", 3)
    assert saved("rows.json", LAYOUTS[layout]) == ROWS


def test_many_rows_under_their_index_and_numbers_at_a_windows_end(saved, monkeypatch):
    monkeypatch.setattr(json_window, "_CHUNK", 5)
    frame = pd.DataFrame({"prompt": "a", "completion": [12345.5 + i for i in range(300)]})
    for orient in ("index", "columns"):
        assert saved("rows.json", frame.to_json(orient=orient)) == frame.to_dict("records")


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 2], "labels": [1, 2]},
        {"messages": [{"role": "user", "text": "a"}]},
        {"examples": [{"prompt": "a"}], "text": "b"},
        {"meta": {"text": "a"}, "prompt": [{"role": "user"}], "completion": [{"role": "a"}]},
    ],
)
def test_a_file_of_one_row_is_no_layout(saved, row):
    assert saved("a.json", json.dumps(row)) == saved("a.json", json.dumps(row, indent=1)) == [row]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (json.dumps({"train": ROWS, "test": ROWS}), 'under both "train" and "test"'),
        ('{"prompt": {"0": "a", "1": "b"}, "completion": {"1": "a"}}', "row 1: the columns differ"),
        ('{"prompt": ["a", "b"], "completion": ["a"]}', "row 2: the columns differ"),
        ('{"columns": ["text"], "data": [["a"], ["b", "c"]]}', "row 2: expected a value for each"),
        (json.dumps({"data": ROWS}, indent=1)[:-4], "cut short"),
        (FRAME.to_json(orient="values"), "expected one JSON object"),
        ('[{"text": "a",}]', "a comma before }"),
        ('```json\n{"text": "a"}\n```', "Markdown code fence"),
    ],
    ids=lambda value: value[:20],
)
def test_json_in_doubt_is_refused(saved, content, expected):
    with pytest.raises(InputError, match=expected):
        saved("rows.json", content)


def test_plain_text_is_read_as_datasets_reads_it(saved, tmp_path):
    rows = saved("a.txt", 'One, two\r\n\n "three"\tfour \ntext\n{five}\n[6]')
    loaded = datasets.Dataset.from_text(str(tmp_path / "a.txt"), cache_dir=str(tmp_path))
    assert texts(rows) == [text for text in loaded["text"] if text]
    assert len(rows) == 5
    assert saved("a.json", json.dumps(texts(rows))) == rows
    assert saved("a.txt", lines(*ROWS)) == saved("a.txt", FRAME.to_csv(index=False)) == ROWS


@pytest.mark.parametrize(
    ("text", "page"),
    [
        ("café", "cp1252"),
        ("It’s “fine” – £5", "cp1252"),  # noqa: RUF001
        ("¿Dónde está el niño? Mañana vendrá él", "cp1252"),
        ("Não sei se a informação é ótima", "cp1252"),
        ("A naïve piñata in São Paulo; Größe", "cp1252"),
        ("Сегодня хорошая погода и мы пойдём гулять в парк после обеда " * 6, "cp1251"),
        ("今日は天気がいいので、午後から公園へ散歩に行きます。" * 9, "cp932"),
        ("Dziękuję, żółw je śniadanie i pójdzie później do szkoły " * 30, "cp1250"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_code_page_that_is_beyond_doubt(saved, text, page):
    notes = Counter()
    assert texts(saved("a.csv", f"text\n{text}\n".encode(page), notes)) == [text]
    assert f"file read as {page}" in next(iter(notes))


@pytest.mark.parametrize(
    "data",
    [
        "Dziękuję, żółw je śniadanie".encode("cp1250"),
        "Děkuji velmi dobře, čeština".encode("cp1250"),
        "Bugün hava güzel değil, teşekkürler".encode("cp1254"),
        "Nu există această valoare în această listă".encode("cp1250"),
        "Привет мир".encode("cp1251"),
        "你好吗".encode("gbk"),
        "Il est très près de l'école".encode("mac_roman"),
        "café crème".encode() + b" caf\xe9",
        "café\n".encode() + "déjà vu à côté".encode("cp1252"),
        "café".encode()[:-1],
        "café".encode().replace(b"\xc3", b""),
    ],
    ids=range(11),
)
def test_damage_and_doubt_never_become_other_letters(saved, data):
    with pytest.raises(InputError, match=r"a\.txt, line \d: not UTF-8 text, at the byte"):
        saved("a.txt", data)


def test_utf8_that_looks_garbled_is_still_utf8(saved):
    assert texts(saved("a.txt", "cafÃ© â€™")) == ["cafÃ© â€™"]


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize(
    "body",
    ['a|"He said\nb|second\nc|It is 5"\nd|last\n', '"He said|a\nb|c\nIt is 5"|d\n', 'a|"\nb|"\n'],
)
def test_stray_quotes_never_join_rows(saved, delimiter, body):
    with pytest.raises(InputError, match="line 2: a quote opens a cell that spans"):
        saved("a.tsv", f"prompt|completion\n{body}".replace("|", delimiter))


def test_cells_that_were_joined_with_tabs_keep_their_quotes(saved):
    cells = ['"He said', 'It is 5"', '"Hi"', '"No," she said', '{"a": ""}']
    rows = saved("a.tsv", "prompt\tcompletion\n" + "".join(f"q\t{cell}\n" for cell in cells))
    assert [row["completion"] for row in rows] == cells
    with pytest.raises(InputError, match='line 2: the quotes around "Hi" may be text'):
        saved("a.tsv", 'prompt\tcompletion\na\t"Hi"\nb\tc\n')


@pytest.mark.parametrize("delimiter", "\t,")
def test_a_written_table_is_read_back_or_names_a_quote(saved, delimiter):
    generator, refused = random.Random(0), 0
    pieces = ["a", "b c", "d", '"', "\n", ", ", "\t", "1,000", "\ufeff"]
    for _ in range(300):
        cells = ["x" + "".join(generator.choices(pieces, k=3)) for _ in range(6)]
        rows = [dict(zip(TABLE[0], cells[i : i + 2], strict=True)) for i in (0, 2, 4)]
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
            [TABLE[0], *(row.values() for row in rows)]
        )
        try:
            assert saved("a.csv", text.getvalue()) == rows
        except InputError as error:
            assert "a quote opens" in str(error)
            refused += 1
    assert refused < 6


def test_the_table_of_a_workbook(saved):
    notes = Counter()
    values = [42, 0.1 + 0.2, True, datetime.date(2024, 3, 1)]
    table = [["Title"], [], [None, "Prompt", "Completion"], *([None, "q", v] for v in values)]
    data = workbook(["old"], notes=[["text"], ["about it"]], rows=table, old=TABLE, empty=[])
    rows = saved("a.xlsx", data, notes)
    assert [row["completion"] for row in rows] == ["42", "0.3", "TRUE", "2024-03-01"]
    assert notes['sheet skipped, "notes", as the rows are in "rows"'] == 1
    assert notes["with a number or date, read without its cell's format"] == 4
    with pytest.raises(InputError, match='rows in the sheets "train" and "test"'):
        saved("a.xlsx", workbook(train=TABLE, test=TABLE))
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        saved("a.xlsx", data[:-50])


def test_a_workbook_of_libreoffice(saved):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{cell.format(t)}</table:table-row>" for t in ("text", "é"))
    files = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<table:table table:name="a">{rows}</table:table>',
    }
    assert saved("a.ods", zipped(files)) == [{"text": "é"}]


@pytest.mark.parametrize("last", ["XFD1048576", "CA1000000", None])
def test_an_oversized_workbook_is_refused(saved, monkeypatch, last):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active[last or "A2"] = "text"
    book.save(data := io.BytesIO())
    if last is None:
        monkeypatch.setattr(workbook_rows, "LARGEST", len(data.getvalue()))
    with pytest.raises(InputError, match="larger than a workbook's limit"):
        saved("a.xlsx", data.getvalue())


def test_what_arrow_changes_is_restored(saved, tmp_path):
    calls = [{"day": "2024-03-01"}, {"city": "Oslo"}]
    rows = [{"messages": [{"role": "a", "arguments": call}]} for call in calls]
    assert saved("a.jsonl", lines(*rows)) == rows
    table = pa.json.read_json(tmp_path / "a.jsonl")
    assert "timestamp" in str(table.schema)
    pa.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows


def test_a_file_that_is_read_whole_has_a_limit(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('{"a": 1}')
    assert read_json_object(path, limit=8) == {"a": 1}
    with pytest.raises(InputError, match="larger than the limit of 7 bytes"):
        read_json_object(path, limit=7)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="is a pipe or a device"):
        read_text(tmp_path / "pipe")
