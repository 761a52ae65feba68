import os

import pytest

from groundrod.runtime.common.planning import gpu_driver


@pytest.mark.parametrize(("cards", "usable"), [((61, 90, 90), "bc"), ((90, 90, 90), "abc")])
def test_trials_get_only_gpus_that_torch_has_kernels_for(monkeypatch, cards, usable):
    def start(**variables):
        assert variables == {"CUDA_VISIBLE_DEVICES": "a,b,c"}
        return ["sm_90"], cards

    os.environ["CUDA_VISIBLE_DEVICES"] = "a,b,c"
    monkeypatch.setattr(gpu_driver, "listed_capabilities", lambda: cards)
    monkeypatch.setattr(gpu_driver, "start_cuda_in_child", start)
    assert gpu_driver.gpus_for_trials() == [*usable]
