from pathlib import Path

import pytest
from beside_one import train
from collective_cases import WithoutStatistics

from warm import linux, show_lightnings_log

pytestmark = linux


class WithARate(WithoutStatistics):
    lr = 0.01


@pytest.mark.thorough
def test_the_finders_curve_is_in_the_report(monkeypatch):
    show_lightnings_log(monkeypatch)
    finder = "{_target_: lightning.pytorch.callbacks.LearningRateFinder, num_training_steps: 24}"
    output = train(WithARate, f"callbacks.finder={finder}", "trainer.max_epochs=1", ranks=1)
    rate = float(output.partition("Learning rate set to ")[2].split()[0])
    page = Path("many/report.html").read_text().partition("Learning-rate finder")[2]
    assert f"suggested: {rate:.3g}" in page
    assert "learning rate, log scale" in page
