"""The shard store under a format of its own, as a run's checkpoint would use it."""

import itertools
import json

import pytest
import torch
from torch import nn

import accel
from accel.checkpoint.manifest import Format
from accel.checkpoint.reader import Reader
from accel.checkpoint.writer import Piece, write
from accel.distributed.communicator import Communicator
from engines import Training
from support import FIXTURES

FORMAT = Format("tests.run", 1)
DTYPES = [torch.bfloat16, torch.int64]
WHOLE = [torch.arange(6, dtype=torch.bfloat16) / 3, torch.arange(6) + 2**60]


def write_range(folder, start, stop):
    piece = Piece((2, 3), start, [whole[start:stop] for whole in WHOLE])
    write(folder, FORMAT, {"epoch": 7}, {"weight": piece}, Communicator())


@pytest.mark.accel("cpu", ranks=3)
def test_every_range_is_read_back_whichever_ranks_wrote_it(shared_tmp_path):
    write_range(shared_tmp_path, *[(4, 6), (0, 0), (0, 4)][accel.rank()])

    reader = Reader(shared_tmp_path, FORMAT)
    assert (reader.manifest["epoch"], reader.manifest["shapes"]) == (7, {"weight": [2, 3]})
    for start, stop in itertools.combinations_with_replacement(range(7), 2):
        expected = [whole[start:stop] for whole in WHOLE]
        torch.testing.assert_close(reader.read("weight", start, stop - start, DTYPES), expected, rtol=0, atol=0)
    with pytest.raises(accel.StateError, match="no file holds element 6"):
        reader.read("weight", 5, 2, DTYPES)
    with pytest.raises(accel.StateError, match="dtype"):
        reader.read("weight", 0, 6, [torch.float16])


def test_one_format_neither_reads_nor_replaces_another(tmp_path):
    write_range(tmp_path, 0, 6)
    ema = accel.EMA(nn.Linear(3, 2, bias=False))
    with pytest.raises(accel.StateError, match=r"not in the accel\.ema format"):
        ema.load(tmp_path)
    with pytest.raises(accel.StateError, match="folder of its own"):
        ema.save(tmp_path)
    assert torch.equal(Reader(tmp_path, FORMAT).read("weight", 0, 6, DTYPES)[1], WHOLE[1])


def test_a_new_formats_first_version_needs_its_checksum(tmp_path):
    write_range(tmp_path, 0, 6)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["crc32"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(accel.StateError, match="damaged"):
        Reader(tmp_path, FORMAT)


@pytest.mark.accel("cpu", ranks=3)
def test_averages_are_written_byte_for_byte_as_the_last_release_wrote_them(shared_tmp_path):
    def contents(folder):
        (generation,) = folder.glob("shards-*")
        manifest = json.loads((folder / "manifest.json").read_text().replace(generation.name, "shards"))
        del manifest["crc32"]  # It covers the generation's random name.
        return json.dumps(manifest), {path.name: path.read_bytes() for path in generation.iterdir()}

    ema = accel.EMA(Training.of_small_model("fsdp2").model)
    ema.load(FIXTURES / "ema-v2")
    ema.save(shared_tmp_path)
    assert contents(shared_tmp_path) == contents(FIXTURES / "ema-v2")
