import pytest
import torch

import accel
from support import forked_jobs, python


@pytest.mark.accel("npu")
def test_get_device_follows_set_device():
    try:
        for choice, index in ((3, 3), ("npu:5", 5), (torch.device("npu", 2), 2), (-1, 2), ("npu", 2)):
            accel.set_device(choice)
            assert accel.get_device() == torch.empty(1, device="npu").device == torch.device("npu", index)
        for bad, message in ((8, "index below 8"), ("cuda:1", "not a npu device"), (1.0, "integer")):
            with pytest.raises(accel.ArgumentError, match=message):
                accel.set_device(bad)
        assert accel.device_name() == "npu:2"
    finally:
        accel.set_device(0)


@pytest.mark.accel("npu", ranks=2)
def test_a_card_that_deepspeed_would_not_take_is_refused():
    pytest.importorskip("deepspeed")
    try:
        accel.set_device(accel.local_rank() + 4)
        with pytest.raises(accel.DeviceError, match="Choose cards with ASCEND_RT_VISIBLE_DEVICES"):
            accel.init_distributed()
    finally:
        accel.set_device(accel.local_rank())


@pytest.mark.accel("cpu")
def test_any_index_is_harmless_on_the_cpu():
    accel.set_device(3)
    accel.init_distributed()
    assert accel.get_device() == torch.device("cpu")


def test_a_card_chosen_with_the_vendors_own_function_is_kept():
    code = "import torch, accel; torch.npu.set_device(2); print(accel.device_name(), accel.get_device())"
    assert python(code, ACCEL_SIMULATE="npu").stdout == "npu:2 npu:2\n"


def test_card_0_is_kept_only_if_it_was_chosen_through_accel():
    code = """
        import os, torch, accel
        (accel if "THROUGH_ACCEL" in os.environ else torch.npu).set_device(0)
        print(accel.get_device())
    """
    jobs = {"accel": ["LOCAL_RANK=1 THROUGH_ACCEL=1"], "vendor": ["LOCAL_RANK=1"]}
    assert forked_jobs(code, jobs, ACCEL_SIMULATE="npu") == {"accel": ["npu:0"], "vendor": ["npu:1"]}


def test_a_gaudi_rank_gets_the_module_that_it_asks_for_or_an_error():
    code = """
        import os, accel
        for step in os.environ["STEPS"].split(","):
            accel.get_device() if step == "get" else accel.set_device(int(step))
        print(os.environ["HLS_MODULE_ID"])
    """
    expected = {
        "STEPS=5": "5",
        "STEPS=5,get,5": "5",
        "STEPS=get,1": "1",
        "STEPS=2 HABANA_VISIBLE_MODULES=4,5,6,7": "6",
        "STEPS=1 HLS_MODULE_ID=7": "7",  # The user's own mapping of local ranks to modules.
        "STEPS=get,5": "DeviceError: Cannot move to hpu device 5. This process holds module 1",
        "STEPS=5,1": "DeviceError: Cannot move to hpu device 1. This process holds module 5",
    }
    jobs = {line: [line] for line in expected}
    outputs = forked_jobs(code, jobs, ACCEL_SIMULATE="hpu", RANK=1, WORLD_SIZE=2, LOCAL_RANK=1)
    assert {line: output.partition(",")[0] for line, (output,) in outputs.items()} == expected
