import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accel

RECORDS = [{"text": "café\u2028☕", "day": "2024-01-02", "n": 1}, {"text": "", "day": "2024-01-03", "n": 2}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
PLAIN = "\n".join(LINES) + "\n"


@pytest.fixture
def _mixed_types():
    import datasets

    if not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets has no Json feature")


needs_mixed_types = pytest.mark.usefixtures("_mixed_types")


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="data.json", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(accel.hf.load_json_dataset(tmp_path / name, tmp_path / "cache", **options))

    return write_and_load


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


SAVED = {
    "plain": PLAIN,
    "no last newline": PLAIN.strip(),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "blank lines": "\n \n" + PLAIN.replace("\n", "\n\t\n\n"),
    "joined files": "".join(f"\ufeff{line}\n" for line in LINES),
    "utf-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "bzip2": bz2.compress(PLAIN.encode()),
    "xz": lzma.compress(PLAIN.encode()),
    "zip of two files": zipped({"1.jsonl": LINES[0], "2.jsonl": LINES[1]}),
    "utf-32": PLAIN.encode("utf-32-be"),
    "on one line": " ".join(LINES),
    "array": json.dumps(RECORDS),
    "indented array": "\ufeff\r\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("form", SAVED)
def test_json_is_read_as_people_save_it(load, form):
    assert load(SAVED[form]) == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\r\n\r\n{"a": }\r\n{"a": 1}', "line 3: this is not valid JSON"),
        ('{"a": 1\n{"a": 2}', "line 1: this is not valid JSON"),
        ('[\n{"a": 1},\n{"a": 2}', "not valid JSON .*line 3"),
        ('{"a": 1}\n}', "line 2: this is not valid JSON"),
        ('[\n{"a": 1},\n\n"b"\n]', "line 4: a record must be an object"),
        ('{"a": 1}\nnull', "line 2: a record must be an object"),
        ('{"a": 1}\n{"a": 1, "a": 2}', "line 2: .*'a' appears twice"),
        ('[{"a": 1},\n{"a": [\n{"b": 1, "b": 2}]}]', "line 3: .*'b' appears twice"),
        ('{"a": 0.5}\n{"a": 9007199254740993}', "line 2: 'a' .*lose digits"),
        ('{"a": 9007199254740993}\n{"a": 0.5}', "line 1: 'a' .*lose digits"),
        ('[{},\n{"a": {"b": [1, 99999999999999999999]}}]', r"line 2: 'a.b.\[\]' .*lose digits"),
        (b'{"a": "b"}\n{"a": "caf\xe9"}', "line 2: .*UTF-8"),
        ('{"a": 1}\n{"\\ud800": 1}', "line 2: .*UTF-8"),
        ('{"data": [{"a": 1}]}', "line 1: .*field='data'"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 1: a record must be an object"),
        ('{"a": 1}\n[{"a": 2}]', "line 2: a record must be an object"),
        pytest.param('{"a": 1}\n' + '{"a":' * 100_000, "line 2: .*recursion", id="bottomless"),
        (zipped({"part.jsonl": "{}\n{"}), r"part\.jsonl, line 2"),
        (PLAIN.encode("utf-16")[:-1], "cannot be read"),
        ("\n\n", "no records"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "cannot be read"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(load, tmp_path, content, message):
    with pytest.raises(accel.ArgumentError, match=rf"data\.json.*{message}"):
        load(content)
    assert not [path for path in tmp_path.glob("cache/**/*") if path.is_file()]


def test_keys_and_floats_that_come_late_are_kept(load):
    records = load('{"a": 1, "b": []}\n' * 2500 + '{"a": 0.5, "b": [{"c": 1}], "d": "e"}')
    assert (records[0], records[-1]) == ({"a": 1, "b": [], "d": None}, {"a": 0.5, "b": [{"c": 1}], "d": "e"})


@needs_mixed_types
@pytest.mark.parametrize(
    "values",
    [
        ["a7", 12, "12", "null", None, '{"b": 1}'],
        [[[0, 3, "colour"]]],
        [0.5, True],
        [1] * 2500 + ["1"],
        [{"id": "a", "score": 0.3}, {"id": 2**64 - 1, "score": 0.7}],
        [[{"content": "hi"}], [{"content": [{"type": "image"}, {"text": "hi"}]}]],
        [json.loads('{"a":' * 70 + "1" + "}" * 70)],
        [json.loads("[" * 70 + "1" + "]" * 70)],
    ],
)
@pytest.mark.timeout(60)
def test_values_that_no_column_type_holds_are_kept(load, values):
    records = [{"value": value} for value in values]
    assert json.dumps(load(json.dumps(records))) == json.dumps(records)


@needs_mixed_types
@pytest.mark.parametrize("number", ["0.3", "NaN", "99999999999999999999"])
def test_a_number_that_datasets_would_alter_among_text_is_refused(load, number):
    with pytest.raises(accel.ArgumentError, match=f"line 2: 'a' has mixed types, .* alter {number}"):
        load(f'{{"a": "b"}}\n{{"a": {number}}}')


def test_an_older_datasets_refuses_mixed_types_by_line(load, monkeypatch):
    import datasets

    monkeypatch.delattr(datasets, "Json", raising=False)
    with pytest.raises(accel.ArgumentError, match="line 3: 'a' changes its type"):
        load('{"a": 1}\n{"a": 2}\n{"a": "b"}')


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ('["a", "b"]', None),
        ('{"data": ["a", "b"]}', "data"),
        ('{"data": {"text": ["a", "b"], "n": [1, 2]}}', "data"),
        ('{"data": {"text": {"0": "a", "1": "b"}, "n": {"0": 1, "1": 2}}}', "data"),
    ],
)
def test_lists_of_text_and_columns_in_a_field_load_as_in_datasets(load, tmp_path, content, field):
    from datasets import Dataset

    records = load(content, field=field)
    assert [record["text"] for record in records] == ["a", "b"]
    assert records == Dataset.from_json(str(tmp_path / "data.json"), cache_dir=str(tmp_path), field=field).to_list()


@needs_mixed_types
def test_a_whole_table_never_loads_as_one_record(load):
    import pandas

    frame = pandas.DataFrame({"text": ["a", "b", "c"], "n": [1, 2, 3]})
    tables = [frame.to_json(orient=orient) for orient in ("columns", "index", "split")]
    for table in (*tables, frame.to_json(indent=2), json.dumps(frame.to_dict("list"))):
        with pytest.raises(accel.ArgumentError, match=r"table of columns.*orient='records'"):
            load(table)
        assert len(load(f"[{table}]")) == 1
    with pytest.raises(accel.ArgumentError, match="table of columns"):
        load(frame[1:].to_json(), "train.jsonl")
    assert load(frame.to_json(orient="records", lines=True)) == frame.to_dict("records")
    assert load('{"ids": [1], "labels": [2]}', "one.jsonl") == [{"ids": [1], "labels": [2]}]
    assert load('{"ids": [1], "text": "a"}') == [{"ids": [1], "text": "a"}]


def test_a_cache_of_the_first_format_is_not_read(load, tmp_path):
    """That reader took a table for one record, and cached it under this key."""
    import pyarrow as pa

    table = {"text": ["a", "b"]}
    key = repr((1, None, [([".json"], hashlib.sha256(json.dumps(table).encode()).hexdigest())]))
    folder = tmp_path / "cache" / "accel-json" / hashlib.sha256(key.encode()).hexdigest()[:32]
    folder.mkdir(parents=True)
    cached = pa.Table.from_pylist([table])
    with pa.ipc.new_stream(str(folder / "records.arrow"), cached.schema) as writer:
        writer.write_table(cached)
    with pytest.raises(accel.ArgumentError, match="table of columns"):
        load(json.dumps(table))


def test_the_cache_is_no_more_readable_than_any_source(tmp_path):
    sources = [tmp_path / "data" / name for name in ("a.jsonl", "b.jsonl")]
    sources[0].parent.mkdir()

    def cache_mode(*modes, folder=0o755):
        sources[0].parent.chmod(folder)
        for source, mode in zip(sources, modes, strict=True):
            source.write_text('{"a": 1}')
            source.chmod(mode)
        (cache,) = accel.hf.load_json_dataset(sources, tmp_path / "cache").cache_files
        return os.stat(cache["filename"]).st_mode & 0o777

    assert cache_mode(0o640, 0o604) == 0o600
    assert cache_mode(0o644, 0o664) == 0o644
    assert cache_mode(0o644, 0o640) == 0o640
    assert cache_mode(0o644, 0o644, folder=0o700) == 0o600
    if os.geteuid() == 0:  # Only root may give a file to any group.
        os.chown(sources[0], -1, os.getegid() + 1)
        assert cache_mode(0o640, 0o644) == 0o600


KEYS = st.sampled_from(["a", "b", "", "[]", "é/\n"])
# The few floats that datasets' decoder alters are refused among other types, which has a test of its own.
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**53), 2**53),
    st.sampled_from([0.5, -0.0, 2.0, 1e10]),
    st.sampled_from(["7", "true", "2024-01-02", '"}', "\u2028\x85\r\x00\ufeff"]),
    st.text(max_size=3),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=6)
LAYOUTS = {
    "lines": lambda records, **style: "\n".join(json.dumps(record, **style) for record in records),
    "array": lambda records, **style: json.dumps(records, **style),
    "field": lambda records, **style: json.dumps({"before": [{}], "data": records}, **style),
}


def assert_holds(loaded, value):
    """Equal, with the same types, but for what the manual allows: None for a missing key, and 1.0 for 1."""
    assert type(loaded) is type(value) or (type(loaded), type(value)) == (float, int)
    if isinstance(value, dict):
        assert value.keys() <= loaded.keys()
        for key in loaded:
            assert_holds(loaded[key], value.get(key))
    elif isinstance(value, list):
        for pair in zip(loaded, value, strict=True):
            assert_holds(*pair)
    else:
        assert loaded == value


@needs_mixed_types
@settings(max_examples=100)
@given(
    records=st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=5),
    weight=st.floats(allow_nan=False),
    layout=st.sampled_from(list(LAYOUTS)),
    style=st.fixed_dictionaries({"indent": st.sampled_from([None, 1]), "ensure_ascii": st.booleans()}),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    padding=st.sampled_from([0, 0, 998, 999]),  # Records are typed a thousand at a time.
)
def test_what_is_loaded_is_what_json_loads_gives(tmp_path, records, weight, layout, style, encoding, newline, padding):
    records = [{}] * padding + [{**record, "weight": weight} for record in records]
    path = tmp_path / ("data.jsonl" if layout == "lines" else "data.json")
    path.write_text(LAYOUTS[layout](records, **style), encoding, newline=newline)
    dataset = accel.hf.load_json_dataset(path, tmp_path, field="data" if layout == "field" else None)
    expected = json.loads(json.dumps(records))
    assert len(dataset) == len(expected)
    assert_holds(dataset.to_list()[padding:], expected[padding:])
    assert_holds(dataset[-1], expected[-1])


def test_field_picks_the_records_out_of_a_wrapper(load):
    wrapper = {"version": 1, "data": RECORDS, "more": [1]}
    assert load(json.dumps(wrapper, indent=1), field="data") == RECORDS
    assert load(json.dumps(wrapper), name="one.jsonl") == [wrapper]
    with pytest.raises(accel.ArgumentError, match="no key 'rows' among"):
        load(json.dumps(wrapper), field="rows")
    with pytest.raises(accel.ArgumentError, match="must name a list"):
        load(json.dumps(wrapper), field="version")
    with pytest.raises(accel.ArgumentError, match=r"line 1: this is not valid JSON.*// note"):
        load("// note\n" + json.dumps(wrapper), field="data")


def test_patterns_splits_and_edits(load, tmp_path):
    assert [load(f'{{"a": {value}}}', name) for value, name in ((0, "1.jsonl"), (1, "1.jsonl"), (2, "2.jsonl"))] == [
        [{"a": value}] for value in range(3)
    ]
    (tmp_path / "empty shard.jsonl").touch()
    files = {"train": str(tmp_path / "*.jsonl"), "test": [tmp_path / "2.jsonl"]}
    splits = accel.hf.load_json_dataset(files, tmp_path / "cache")
    assert {name: split.to_dict() for name, split in splits.items()} == {"train": {"a": [1, 2]}, "test": {"a": [2]}}
    with pytest.raises(accel.ArgumentError, match="matches no file"):
        accel.hf.load_json_dataset(tmp_path / "*.json")


@pytest.mark.accel("npu", ranks=2)
def test_rank_0_alone_builds_the_cache_and_its_error_reaches_all(shared_tmp_path, monkeypatch):
    import pyarrow

    good, bad, cache = (shared_tmp_path / name for name in ("good.jsonl", "bad.jsonl", "cache"))
    if accel.is_rank_0():
        good.write_bytes(PLAIN.encode())
        bad.write_bytes(PLAIN.encode() + b"{")
    writes, new_stream = [], pyarrow.ipc.new_stream
    monkeypatch.setattr(pyarrow.ipc, "new_stream", lambda *given: writes.append(given) or new_stream(*given))
    for _ in range(2):
        assert accel.hf.load_json_dataset(good, cache).to_list() == RECORDS
    assert len(writes) == accel.is_rank_0()
    with pytest.raises(accel.ArgumentError, match=r"bad\.jsonl, line 3"):
        accel.hf.load_json_dataset(bad, cache)
