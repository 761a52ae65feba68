from harness import train


def test_learns():
    run = train("starter")
    assert run.metrics["test/acc"] > 0.95
