import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel.data import (
    get_document_boundaries,
    get_ltor_masks_and_position_ids,
    get_tune_attention_mask,
    to_additive_mask,
    to_keep_mask,
)
from accel.nn import attention_mask_func
from support import BACKENDS

pytestmark = pytest.mark.accel(*BACKENDS, "hpu-lazy")
EOD = 0


def rectangles(largest):
    def rows(length):
        return st.lists(st.lists(st.integers(0, largest), min_size=length, max_size=length), min_size=1, max_size=3)

    return st.integers(1, 9).flatmap(rows)


def on_device(rows):
    return torch.tensor(rows).to(accel.get_device())


@pytest.mark.parametrize("mask_loss", [False, True])
@given(rows=rectangles(2))
def test_masks_equal_their_definition(rows, mask_loss):
    span = range(len(rows[0]))
    for reset_positions, reset_mask in ((False, False), (False, True), (True, False), (True, True)):
        mask, loss, positions = get_ltor_masks_and_position_ids(
            on_device(rows), EOD, reset_positions, reset_mask, mask_loss
        )
        hidden = [[[[j > i or (reset_mask and EOD in row[j:i]) for j in span] for i in span]] for row in rows]
        assert mask.tolist() == (hidden if reset_mask else hidden[:1])
        assert loss.tolist() == [[float(not mask_loss or token != EOD) for token in row] for row in rows]
        since = [[sum(not reset_positions or EOD not in row[j:i] for j in range(i)) for i in span] for row in rows]
        assert positions.tolist() == since
        assert (mask.dtype, loss.dtype, positions.dtype) == (torch.bool, torch.float32, torch.int64)


@given(rows=rectangles(1))
def test_padding_is_hidden_on_either_side(rows):
    span = range(len(rows[0]))
    expected = [[[[j > i or not row[j] for j in span] for i in span]] for row in rows]
    assert get_tune_attention_mask(on_device(rows)).tolist() == expected


@pytest.mark.accel("cpu")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32])
def test_an_eod_token_beyond_the_dtype_matches_no_token(dtype):
    data, wraps_to_zero = torch.tensor([[1, 0, 2]], dtype=dtype), 2 ** torch.iinfo(dtype).bits
    mask, loss, positions = get_ltor_masks_and_position_ids(data, wraps_to_zero, True, True, True)
    assert (mask[0, 0, 2].any(), loss.tolist(), positions.tolist()) == (False, [[1, 1, 1]], [[0, 1, 2]])
    assert get_document_boundaries(data, wraps_to_zero)[0].tolist() == [0, 3]
    largest = torch.iinfo(dtype).max
    assert get_document_boundaries(torch.tensor([[largest, 1]], dtype=dtype), largest)[0].tolist() == [0, 1, 2]


def test_an_additive_mask_is_not_taken_for_a_padding_mask():
    additive = [on_device([[0.0, last]]) for last in (-1e9, -torch.inf, torch.nan, 0.0)]
    for mask in (*additive, torch.tensor([[0, -10000]])):
        with pytest.raises(accel.ArgumentError, match="additive"):
            get_tune_attention_mask(mask)
    assert get_tune_attention_mask(on_device([[1.0, 0.0]])).tolist() == [[[[False, True], [False, True]]]]


def test_every_form_gives_the_same_attention():
    data = on_device([[5, EOD, 6, 7, EOD, 8]])
    boundaries, longest = get_document_boundaries(data, EOD)
    assert (boundaries.tolist(), boundaries.dtype, longest) == ([0, 2, 5, 6], torch.int32, 3)
    assert get_document_boundaries(on_device([[1, EOD], [1, 1]]), EOD)[0].tolist() == [0, 2, 4]
    mask = get_ltor_masks_and_position_ids(data, EOD, False, True, False)[0]
    x = torch.randn(1, 2, 6, 4).to(data.device)
    parts = x.split(boundaries.diff().tolist(), 2)
    expected = torch.cat([F.scaled_dot_product_attention(part, part, part, is_causal=True) for part in parts], 2)
    for form in (to_keep_mask(mask), to_additive_mask(mask)):
        torch.testing.assert_close(F.scaled_dot_product_attention(x, x, x, form), expected)
    for form in (mask, to_additive_mask(mask)):
        torch.testing.assert_close(attention_mask_func(x @ x.mT / 2, form).softmax(-1) @ x, expected)


def test_long_contexts_need_nothing_quadratic():
    data = torch.ones(1, 131072, dtype=torch.long, device=accel.get_device())
    mask, *rest = get_ltor_masks_and_position_ids(data, EOD, True, True, True, dense_mask=False)
    assert mask is None
    assert sum(tensor.nbytes for tensor in rest) < 10e6
    with pytest.raises(ValueError, match="dense_mask=False"):
        get_ltor_masks_and_position_ids(data.expand(512, -1), EOD, False, True, False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masking_is_in_place_crops_and_never_gives_nan(dtype):
    hidden = get_tune_attention_mask(on_device([[0, 1, 1, 1]]))
    for mask in (
        hidden,
        to_additive_mask(hidden, dtype),
        torch.zeros_like(hidden, dtype=torch.float32).masked_fill(hidden, -torch.inf),
    ):
        leaf = torch.full((1, 2, 3, 3), -20000.0, dtype=dtype, device=hidden.device, requires_grad=True)
        scores = leaf * 1
        assert attention_mask_func(scores, mask) is scores
        odds = scores.softmax(-1)
        assert odds[0, 0, 1:].tolist() == [[0, 1, 0], [0, 0.5, 0.5]]
        odds.square().sum().backward()
        assert odds.isfinite().all() & leaf.grad.isfinite().all()


@pytest.mark.accel("cpu")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: get_ltor_masks_and_position_ids(torch.ones(1, 2).long(), None, True, False, False),
            "eod_token is None",
        ),
        (lambda: get_ltor_masks_and_position_ids(torch.ones(2).long(), 0, False, False, False), r"shape \[2\]"),
        (lambda: to_keep_mask(torch.ones(2, 2)), "True means hidden"),
        (lambda: attention_mask_func(torch.ones(2, 2), torch.ones(2, 2).long()), "either way"),
        (lambda: attention_mask_func(torch.ones(3, 3), torch.ones(2, 2)), "does not cover"),
        (lambda: attention_mask_func(torch.ones(1, 3), torch.ones(4, 4)), "key-value cache"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
