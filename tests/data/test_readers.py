"""The records of files and datasets, with their splits and locations."""

import csv
import gzip
import io
import json

import datasets
import hypothesis
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.data.readers.huggingface import wrap_dataset
from kdjax.data.readers.opening import open_records

RECORDS = [
    {"messages": [{"role": "user", "content": f"né {index}"}], "scores": [index, 0.5]}
    for index in range(3)
]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read_records(path):
    shards = open_records(DataConfig(source=path)).shards
    return [record for shard in shards for record in shard.iterate_records()]


def read_rows(path):
    return [list(record.fields.values()) for record in read_records(path)]


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize(
    ("name", "text", "last_line"),
    [
        ("a.jsonl", "\ufeff\n" + JSON_LINES, 4),
        ("a.JSONL.gz", JSON_LINES.replace("\n", "\r\n"), 3),
        ("a.json", JSON_LINES, 3),
        ("a.json", json.dumps(RECORDS, indent=1), 26),
        ("a.json.gz", json.dumps(RECORDS), 1),
    ],
)
def test_json_records_keep_nested_values_and_line_numbers(name, text, last_line, tmp_path):
    records = read_records(write_file(tmp_path / name, text))
    assert [record.fields for record in records] == RECORDS
    assert records[-1].location == f"{tmp_path / name} line {last_line}"


def test_parquet_and_datasets_give_the_same_records(tmp_path):
    features = datasets.Features(
        messages=datasets.List(datasets.Json()),
        scores=datasets.List(datasets.Value("float64")),
    )
    dataset = datasets.Dataset.from_list(RECORDS, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for path in tmp_path / "a.parquet", tmp_path / "saved":
        assert [record.fields for record in read_records(path)] == RECORDS
    (shard,) = wrap_dataset(dataset.select([2, 0]).with_format("numpy"), "data").shards
    assert list(shard.iterate_records()) == [(RECORDS[2], "data row 0"), (RECORDS[0], "data row 1")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": \n', "line 2 is not a JSON object"),
        ("a.json", '[{"a": 1},\n\n 7]', "line 3 is not a JSON object"),
        ("a.json", '[{"a": 1},\n', "line 2 is not a JSON object"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "more text follows the array"),
        ("a.jsonl", '{"a": ' + "[" * 10**6, "line 1 is not a JSON object"),
        ("a.parquet", "no Parquet", "cannot read .*a.parquet"),
    ],
    ids=range(6),
)
def test_a_malformed_file_is_refused_with_its_line(name, text, message, tmp_path):
    with pytest.raises(KdjaxError, match=message):
        read_records(write_file(tmp_path / name, text))


def test_a_truncated_archive_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSON_LINES.encode())[:-12])
    with pytest.raises(KdjaxError, match="cannot decompress"):
        read_records(tmp_path / "a.jsonl.gz")


def test_an_unpaired_surrogate_is_replaced_and_a_pair_is_kept(tmp_path):
    line = json.dumps({"text": "cut \ud83d", "turns": [{"content": "\ude00 whole 😀"}]})
    assert read_rows(write_file(tmp_path / "a.jsonl", line)) == [
        ["cut \ufffd", [{"content": "\ufffd whole 😀"}]]
    ]


@pytest.mark.parametrize(
    ("expected_splits", "unused_names"),
    [
        ({"eval.csv": "validation", "train.csv": "train"}, ["eval_results.json", "notes.txt"]),
        ({"dev.csv": "validation", "train.csv": "train"}, ["eval.csv", "train.csv.gz"]),
        ({"test.csv": "test", "train.csv": "train"}, ["test_fixed.csv", "test_predictions.csv"]),
        ({"sst_test.csv": "test", "sst_train.csv": "train"}, ["sst_test_old.csv"]),
        ({"train-1.csv.gz": "train", "train-2.csv.gz": "train"}, ["training_args.json"]),
        ({"train/a.csv": "train", "train/b.csv": "train", "val/a.csv": "validation"}, []),
        (
            {
                "data/test_matched-00000-of-00001.csv": "test",
                "data/test_mismatched-00000-of-00001.csv": "test",
                "data/train-00000-of-00002-0ab3f.csv": "train",
                "data/train-00001-of-00002-9cc1e.csv": "train",
                "data/unsupervised-00000-of-00001.csv": "unlabelled",
            },
            ["dataset_infos.json"],
        ),
    ],
)
def test_a_directory_gives_its_splits_and_names_the_rest(expected_splits, unused_names, tmp_path):
    for name in (*expected_splits, *unused_names):
        write_file(tmp_path / name, "text\na\n")
    source = open_records(DataConfig(source=tmp_path))
    splits = {shard.path.relative_to(tmp_path).as_posix(): shard.split for shard in source.shards}
    assert splits == expected_splits
    assert source.skipped == tuple(f"the file {name}" for name in unused_names)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (
            ["train.csv", "test_a.csv", "test_b.csv"],
            "test_a.csv, test_b.csv could each be the test",
        ),
        (["train.csv", "train.tsv"], "could each be the train"),
        (["cola/train.csv", "sst2/train.csv"], "has the subsets cola, sst2"),
    ],
)
def test_an_ambiguous_directory_is_refused(names, message, tmp_path):
    for name in names:
        write_file(tmp_path / name, "text\na\n")
    with pytest.raises(KdjaxError, match=message):
        open_records(DataConfig(source=tmp_path))


def test_stray_quotes_and_a_short_row_leave_every_tsv_row(tmp_path):
    rows = [[f"text {index}", str(index % 2)] for index in range(60)]
    rows[5][0], rows[35][0], rows[40][0] = '"it arrives late', 'it is 40"', '"never closed'
    lines = ["\t".join(row) for row in rows]
    lines[50], rows[50][1] = rows[50][0], ""
    assert read_rows(write_file(tmp_path / "a.tsv", "\n".join(["text\tlabel", *lines]))) == rows


def test_stray_quotes_that_would_merge_csv_rows_are_refused(tmp_path):
    lines = ["text,label", '"late,1', *(f"text {index},0" for index in range(20)), '40",1']
    with pytest.raises(KdjaxError, match="line 2 has a stray quote"):
        read_rows(write_file(tmp_path / "a.csv", "\n".join(lines)))


@hypothesis.given(
    st.lists(st.text('ab ",;\n', max_size=8).map("x{}x".format), min_size=1, max_size=6),
    st.sampled_from(",\t"),
    st.integers(0, 2),
)
def test_what_a_csv_writer_quotes_is_read_back(tmp_path_factory, texts, delimiter, text_index):
    rows = [[*["1", "2"][:text_index], text, *["1", "2"][text_index:]] for text in texts]
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([["p", "q", "r"], *rows])
    path = write_file(tmp_path_factory.getbasetemp() / "quoted.csv", stream.getvalue())
    assert read_rows(path) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_batches_have_the_rows_and_columns_of_the_whole_file(name, tmp_path):
    dataset = datasets.Dataset.from_dict({"x": [f"v{index}" for index in range(25)]})
    dataset = dataset.add_column("late", [None] * 24 + ["z"])
    if name == "a.jsonl":
        text = "\n".join(json.dumps({k: v for k, v in row.items() if v}) for row in dataset)
        write_file(tmp_path / name, text)
    else:
        getattr(dataset, f"to_{name[2:]}")(tmp_path / name)
    (shard,) = open_records(DataConfig(source=tmp_path / name)).shards
    (whole,) = shard.iterate_batches()
    batches = list(shard.iterate_batches(20))
    assert [len(batch.row_numbers) for batch in batches] == [10, 10, 5]
    assert [number for batch in batches for number in batch.row_numbers] == list(whole.row_numbers)
    for index, (_, values) in enumerate(whole.columns):
        assert [value for batch in batches for value in batch.columns[index][1]] == values


def write_sparse_json(path, key_count):
    write_file(path, "\n".join(json.dumps({f"key{index}": 1}) for index in range(key_count)))


def write_repeated_string(path, length, row_count, is_in_list=False):
    cells = pyarrow.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), ["a" * length])
    if is_in_list:
        cells = pyarrow.ListArray.from_arrays([0, row_count], cells)
    table = pyarrow.table({"text": cells})
    pyarrow.parquet.write_table(table, path, compression="zstd", store_schema=False)


def write_gzip_bomb(path):
    path.write_bytes(gzip.compress(b"a" * 2**24) * 1000)


def write_wide_headings(path):
    write_file(path, ",".join(map(str, range(15_000))) + "\n" + "1\n" * 100_000)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.jsonl", lambda path: write_sparse_json(path, 60_000), "limit of 20,000 columns"),
        ("a.jsonl", lambda path: write_sparse_json(path, 19_000), "limit of 256 MB"),
        ("a.jsonl.gz", write_gzip_bomb, "limit of 256 MB"),
        ("a.csv", write_wide_headings, "limit of 256 MB"),
        ("a.parquet", lambda path: write_repeated_string(path, 17 * 10**6, 600), "has a cell of"),
        ("a.parquet", lambda path: write_repeated_string(path, 10**6, 10**5), "limit of 256 MB"),
        ("a.parquet", lambda path: write_repeated_string(path, 10**6, 10**5, True), "of 256 MB"),
    ],
    ids=range(7),
)
def test_a_small_file_that_decodes_past_a_limit_is_refused(name, write, message, tmp_path):
    write(tmp_path / name)
    (shard,) = open_records(DataConfig(source=tmp_path / name)).shards
    with pytest.raises(KdjaxError, match=message):
        list(shard.iterate_batches())
