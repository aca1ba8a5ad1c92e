import itertools
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel.data import ConcatDataset, Concatenator, pack
from support import skip_unless_gpt2_takes_packed_rows

LENGTHS = st.lists(st.integers(0, 20), min_size=1, max_size=60).filter(any)
POLICIES = st.sampled_from(["split", "truncate"])


def numbered(lengths):
    """Samples in which no token repeats, and none is the padding."""
    tokens = itertools.count(1)
    return [list(itertools.islice(tokens, length)) for length in lengths]


def pieces(samples, length, overflow):
    ends = [len(sample) if overflow == "split" else min(len(sample), 1) for sample in samples]
    return [sample[at : at + length] for sample, end in zip(samples, ends, strict=True) for at in range(0, end, length)]


def lists(rows):
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def documents(row):
    starts = [at for at, position in enumerate(row["position_ids"]) if position == 0]
    parts = [row["input_ids"][start:end] for start, end in itertools.pairwise([*starts, None])]
    return [part for part in parts if part[0]]


def check_rows(rows, samples, length):
    for index, row in enumerate(lists(rows)):
        found = documents(row)
        sizes = [len(document) for document in found]
        padding = length - sum(sizes)
        assert found and len(row["input_ids"]) == length
        assert row["labels"] == [label for document in found for label in [-100, *document[1:]]] + [-100] * padding
        assert row["position_ids"] == [position for size in [*sizes, padding] for position in range(size)]
        assert rows.boundaries(index).tolist() == [0, *itertools.accumulate(sizes)]
        assert all(set(part) <= set(samples[at]) for part, at in zip(found, rows.sample_indices(index), strict=True))
        visible = torch.block_diag(*(torch.ones(size, size).tril() for size in [*sizes, padding]))
        assert torch.equal(torch.tensor(row["attention_mask"]).exp(), visible[None])
    report, kept = rows.report, sum(int(row["input_ids"].count_nonzero()) for row in rows)
    assert (report.kept, report.padded) == (kept, len(rows) * length - kept)
    assert (report.dropped, report.empty_samples) == (sum(map(len, samples)) - kept, samples.count([]))


@given(LENGTHS, st.integers(1, 24), POLICIES)
def test_pack_keeps_samples_whole_and_fills_rows_as_best_fit_does(lengths, length, overflow):
    samples = numbered(lengths)
    rows, expected = pack(samples, length, overflow=overflow), pieces(samples, length, overflow)
    check_rows(rows, samples, length)
    assert sorted(part for row in lists(rows) for part in documents(row)) == expected
    rooms = []
    for size in sorted(map(len, expected), reverse=True):
        if fitting := [room for room in rooms if room >= size]:
            rooms.remove(min(fitting))
        rooms.append(min(fitting, default=length) - size)
    assert sorted(row["input_ids"].count(0) for row in lists(rows)) == sorted(rooms)


def test_positions_restart_with_each_document():
    rows = pack([[1, 2, 3], [4, 5]], 5)
    assert rows[0]["position_ids"].tolist() == rows[-1]["position_ids"].tolist() == [0, 1, 2, 0, 1]
    assert rows.boundaries(0).dtype is torch.int32


def test_overlong_samples_follow_the_policy():
    samples = numbered([5, 2, 3])
    assert str(pack(samples, 4, overflow="split").report) == "3 rows: 10 tokens kept, 2 padded, 0 dropped"
    assert pack(samples, 4, overflow="truncate").report.dropped == 1
    with pytest.raises(accel.ArgumentError, match=r"Sample 0 has 5 tokens.*overflow='split'"):
        pack(samples, 4)
    assert [row["input_ids"] for row in lists(pack([[1, 2, 3]], 4, pad_token_id=9))] == [[1, 2, 3, 9]]


def test_every_form_of_samples_gives_the_same_rows():
    from datasets import Dataset, concatenate_datasets

    columns = {
        "input_ids": [[0, 1, 2, 3], [4, 5, 0, 0], [0, 0, 0, 0]],
        "attention_mask": [[0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]],
        "labels": [[0, -100, -100, 3], [4, 5, 0, 0], [0, 0, 0, 0]],
        "weight": [[0, 0.5, 1, 1], [1, 2, 0, 0], [0, 0, 0, 0]],
    }
    dataset = Dataset.from_dict({**columns, "text": list("abc"), "id": [7, 8, 9]})
    forms = [
        columns,
        {name: torch.tensor(values) for name, values in columns.items()},
        list(dataset),
        iter(dataset),
        dataset,
        dataset.with_format("torch"),
        dataset.with_transform(lambda batch: batch),
        dataset.select([2, 1, 0]),
        concatenate_datasets([dataset.select([0]), dataset.select([1, 2])]),
    ]
    expected = {
        "input_ids": [1, 2, 3, 4, 5, 0],
        "labels": [-100, -100, 3, -100, 5, -100],
        "weight": [0.5, 1, 1, 1, 2, 0],
        "position_ids": [0, 1, 2, 0, 1, 0],
    }
    for form in forms:
        rows = pack(form, 6, dense_mask=False)
        assert lists(rows) == [expected]
        assert (rows.report.stripped, rows.report.empty_samples) == (7, 1)


@given(st.lists(LENGTHS, min_size=1, max_size=3), st.integers(1, 24))
def test_a_dataset_in_several_blocks_packs_as_its_lists_do(blocks, length):
    from datasets import Dataset, concatenate_datasets

    dataset = concatenate_datasets([Dataset.from_dict({"input_ids": numbered([3, *block])}) for block in blocks])
    dataset = dataset.select(range(1, len(dataset)))
    samples = [record["input_ids"] for record in dataset]
    assert lists(pack(dataset, length, overflow="split")) == lists(pack(samples, length, overflow="split"))
    assert lists(ConcatDataset(dataset, length)) == lists(ConcatDataset(samples, length))


def test_columns_that_a_format_hides_are_not_packed():
    from datasets import Dataset

    dataset = Dataset.from_dict({"input_ids": [[1, 2]], "labels": [[7, 7]]}).with_format("torch", columns=["input_ids"])
    assert pack(dataset, 2)[0]["labels"].tolist() == [-100, 2]


def test_concat_dataset_reads_a_dataset_in_place():
    from datasets import Dataset

    dataset = Dataset.from_dict({"input_ids": np.arange(1 << 20, dtype=np.int32).reshape(64, -1)})
    tracemalloc.start()
    rows = ConcatDataset(dataset, 5000, dense_mask=False, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dataset.data.nbytes / 10
    assert pickle.loads(pickle.dumps(rows))[3]["input_ids"].tolist() == list(range(15_000, 20_000))


BAD_COLUMNS = [
    ({"text": ["a"]}, "no input_ids"),
    ({"input_ids": [[1], None]}, "sample 1 must be a flat list"),
    ({"input_ids": [[1], [2, None]]}, "sample 1 must be a flat list"),
    ({"input_ids": [[1.5]]}, "list of integers"),
    ({"input_ids": [[[1, 2]]]}, "flat list"),
    ({"input_ids": [1, 2]}, "flat list"),
    ({"input_ids": [[1], [-100]]}, "Sample 1 has a negative token"),
    ({"input_ids": [[1], [2, 3]], "labels": [[1, 2], [3]]}, "Sample 0 has 1 input_ids but 2 labels"),
    ({"input_ids": [[1]], "labels": [1]}, "labels of sample 0"),
    ({"input_ids": [[1], [2]], "weight": [[1], None]}, "Sample 1 has the fields"),
    ({"input_ids": [[1, 2]], "attention_mask": [[1, 2]]}, "holds 2"),
    ({"input_ids": [[1]], "position_ids": [[0]]}, "position_ids"),
    ({"input_ids": [[], []]}, "no tokens"),
    ({"input_ids": []}, "no tokens"),
]


@pytest.mark.parametrize(("columns", "message"), BAD_COLUMNS)
def test_bad_samples_are_named(columns, message):
    from datasets import Dataset

    for packer, samples in itertools.product((pack, ConcatDataset), (columns, Dataset.from_dict(columns))):
        with pytest.raises(accel.ArgumentError, match=message):
            packer(samples, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack([[1]], 0), "length must be"),
        (lambda: pack([[1]], 4, overflow="drop"), "overflow must be"),
        (lambda: pack([[1]], 4, pad_token_id=None), "pad_token_id must be"),
        (lambda: pack("text", 4), "of type str"),
        (lambda: pack([1, 2], 4), "flat list"),
        (lambda: pack({"input_ids": [[1]], "labels": []}, 4), "one entry per sample"),
        (lambda: pack([[1]], 131072), "64.0 GiB.*dense_mask=False"),
        (lambda: pack([[1]], 4)[:1], "by integer"),
        (lambda: ConcatDataset([[1, 2, 3]], 2, tail="error"), "leave 1 over"),
        (lambda: ConcatDataset([[1]], 2, tail="drop"), "do not fill one row"),
        (lambda: Concatenator(2)({"input_ids": [[1], [2, 3, 4]]}), "Sample 1 of this batch"),
        (lambda: Concatenator(2)({"input_ids": [1, 2]}), "batched=True"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(accel.ArgumentError, match=message):
        call()


def test_long_rows_need_nothing_quadratic():
    row = pack([np.arange(100_000)], 131072, dense_mask=False)[0]
    assert sum(values.nbytes for values in row.values()) < 10e6


@given(LENGTHS, st.integers(1, 24), st.sampled_from(["pad", "drop"]))
def test_concat_dataset_cuts_the_stream_into_equal_rows(lengths, length, tail):
    samples = numbered([*lengths, length])
    rows, total = ConcatDataset(samples, length, tail=tail), sum(lengths) + length
    check_rows(rows, samples, length)
    kept = total if tail == "pad" else total // length * length
    assert [token for row in lists(rows) for token in row["input_ids"]] == [
        *range(1, kept + 1),
        *[0] * (-kept % length),
    ]


def test_concat_dataset_shows_progress(capsys):
    ConcatDataset(numbered([1, 2, 3]), 2, progress=False)
    assert not capsys.readouterr().err
    ConcatDataset(numbered([1, 2, 3]), 2)
    assert "3/3" in capsys.readouterr().err


@given(LENGTHS, st.integers(1, 24), POLICIES, st.sampled_from([None, 0]))
def test_concatenator_keeps_order_between_rows_and_reports_losses(lengths, length, overflow, padding):
    samples = numbered(lengths)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        columns = Concatenator(length, overflow=overflow, pad_token_id=padding)({"input_ids": samples})
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    found, expected = [sorted(documents(row)) for row in rows], pieces(samples, length, overflow)
    assert [part for parts in found for part in parts] == expected
    assert all(sum(map(len, parts)) + len(later[0]) > length for parts, later in itertools.pairwise(found))
    for row in rows:
        assert (1 if padding is None else length) <= len(row["input_ids"]) <= length
        labels = [label for part in documents(row) for label in [-100, *part[1:]]]
        assert row["labels"] == labels + [-100] * row["input_ids"].count(0)
    lost = sum(lengths) - sum(map(len, expected))
    assert [f"dropped {lost} of" in str(warning.message) for warning in caught] == [True] * bool(lost)


def test_concatenator_shuffles_by_its_seed_alone_under_map():
    from datasets import Dataset

    samples = numbered([1] * 20)
    dataset = Dataset.from_dict({"input_ids": samples, "attention_mask": [[1]] * 20, "text": ["a"] * 20})

    def mapped(seed, **options):
        return dataset.map(Concatenator(8, seed=seed), batched=True, **options).to_dict()

    assert set(mapped(0)) == {"input_ids", "labels", "position_ids"}
    assert mapped(0) == mapped(0, batch_size=8, remove_columns=dataset.column_names) != mapped(1)
    assert mapped(None)["input_ids"] == [[*range(1, 9)], [*range(9, 17)], [*range(17, 21)]]
    first, second, _ = mapped(0)["input_ids"]
    assert [token + 8 for token in first] != second


def test_concatenator_under_map_gives_what_lists_give_and_sees_edits_to_the_batch():
    from datasets import Dataset

    columns = {"input_ids": [[1, 2, 0], [3], [4, 5]], "attention_mask": [[1, 1, 0], [1], [1, 1]]}
    columns |= {"labels": [[1, -100, 0], [3], [4, 5]], "weight": [[0.5, 1, 0], [2], [3, 4]], "text": list("abc")}
    dataset, join = Dataset.from_dict(columns), Concatenator(4, pad_token_id=9)
    assert dataset.map(join, batched=True).to_dict() == join(columns)

    def edit_and_join(batch):
        batch["input_ids"][1][0] = 8
        return join(batch)

    assert sorted(dataset.map(edit_and_join, batched=True)[0]["input_ids"]) == [1, 2, 8, 9]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_pretrained_logits_of_a_packed_document_equal_its_own(attention):
    from transformers import AutoModelForCausalLM, AutoTokenizer, __version__, default_data_collator

    skip_unless_gpt2_takes_packed_rows()
    options = {} if __version__.startswith("4.") else {"use_kernels": False}
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation=attention, **options)
    texts = ["The capital of France is Paris.", "def add(a, b):", "It rained."]
    samples = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(texts)
    rows = pack(samples, 20)
    assert sorted(rows.sample_indices(0)) == [0, 1, 2]
    with torch.no_grad():
        logits = model(**default_data_collator([rows[0]])).logits[0]
        for sample, (start, end) in zip(rows.sample_indices(0), itertools.pairwise(rows.boundaries(0)), strict=True):
            alone = model(torch.tensor([samples["input_ids"][sample]])).logits[0]
            torch.testing.assert_close(logits[start:end], alone, atol=1e-3, rtol=0)


def test_the_trainer_sees_each_document_alone(tmp_path):
    check_trainer(tmp_path)


@pytest.mark.accel("hpu-lazy")
def test_rows_suit_lazy_mode(tmp_path):
    check_trainer(tmp_path)


def check_trainer(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes))
    samples = numbered([3, 2, 4, 5])
    with torch.no_grad():
        alone = [model(torch.tensor([sample]), labels=torch.tensor([sample])).loss for sample in samples]
    expected = np.average(alone, weights=[len(sample) - 1 for sample in samples])
    arguments = accel.hf.training_arguments(
        output_dir=str(tmp_path), bf16=False, fp16=False, learning_rate=0, max_steps=2, save_strategy="no", report_to=[]
    )
    forms = [pack(samples, 8), ConcatDataset(samples, 9)]
    if not transformers.__version__.startswith("4."):
        forms.append(pack(samples, 8, dense_mask=False))
    for rows in forms:
        loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        assert loss == pytest.approx(expected, rel=1e-3)
