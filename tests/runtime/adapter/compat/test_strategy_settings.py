import pickle
from datetime import timedelta

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from groundrod.runtime.adapter.compat import strategy_settings
from groundrod.runtime.adapter.compat.patching import mix_into
from groundrod.runtime.adapter.compat.strategy_settings import Settings, read


class Theirs(DDPStrategy):
    def _setup_model(self, model):
        return model

    def reduce_boolean_decision(self, decision):
        return ["theirs", super().reduce_boolean_decision(decision)]


class Ours(DDPStrategy):
    def reduce_boolean_decision(self, decision):
        return "ours"


def test_settings_are_read_and_completed():
    ddp = DDPStrategy(start_method="spawn", bucket_cap_mb=1, timeout=timedelta(1))
    fsdp = FSDPStrategy(state_dict_type="sharded")
    for each in (ddp, fsdp):
        strategy_settings.complete(each, "gloo", timedelta(2))
    assert read(ddp) == Settings("spawn", "gloo", {"bucket_cap_mb": 1}, False)
    assert read(fsdp) == Settings("popen", "gloo", {}, True)
    assert (ddp._timeout.days, fsdp._timeout.days, ddp.process_group_backend) == (1, 2, "gloo")


def test_a_wrapper_of_the_users_is_recognised():
    strategies = Theirs(), DDPStrategy(static_graph=True), DDPStrategy()
    assert [*map(strategy_settings.wraps_in_its_own_way, strategies)] == [True, True, False]


def test_our_class_lies_below_the_users_and_survives_pickling():
    sent = pickle.loads(pickle.dumps(mix_into(Theirs(bucket_cap_mb=1), Ours)))
    assert sent.reduce_boolean_decision(True) == ["theirs", "ours"]
    assert read(sent).wrapper_options == {"bucket_cap_mb": 1}
    assert type(mix_into(DDPStrategy(), Ours)) is Ours


def test_a_strategy_is_mixed_only_once():
    strategy = mix_into(mix_into(Theirs(), Ours), Ours)
    assert strategy.reduce_boolean_decision(True) == ["theirs", "ours"]


def test_configure_ddp_takes_our_wrapper_or_gives_theirs_our_group():
    class Noting(DDPStrategy):
        def _setup_model(self, model):
            return dict(self._ddp_kwargs)

    found = []
    for strategy in (DDPStrategy(), Noting(), Noting(process_group="theirs")):
        strategy.parallel_devices = [torch.device("cpu")]
        strategy.connect(LightningModule())
        before = read(strategy)
        with strategy_settings.wrapping(strategy, lambda: "our wrapper", "ours"):
            strategy.configure_ddp()
        found.append(strategy.model)
        assert read(strategy) == before
    assert found == ["our wrapper", {"process_group": "ours"}, {"process_group": "theirs"}]
