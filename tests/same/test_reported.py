"""Modules from public bug reports are right, or say why not. `make reports` prints all of them."""

import pytest
import reported_first
import reported_second
from reported_outcomes import FAILS, RIGHT, WRONG, ours, outcome

from warm import linux

pytestmark = [linux, pytest.mark.thorough]
HARMLESS = [*reported_first.CASES[-10:], *reported_second.CASES[-10:]]


@pytest.mark.parametrize("module", [*reported_first.CASES, *reported_second.CASES])
def test_none_is_silently_wrong_and_harmless_ones_raise_no_alarm(module):
    verdict, details = outcome(ours, module)
    assert verdict not in (WRONG, FAILS), details
    assert module not in HARMLESS or (verdict, details) == (RIGHT, "")
