import importlib
from pathlib import Path

import pytest

from groundrod.runtime.adapter.state.sites import sites_in

CASES = {  # the uses of self.a, and whether a batch sees what an earlier one has left
    "self.a += x": ("adds", False),
    "self.a = self.a + x - 1": ("adds", False),
    "self.a['k'][x].append(x)": ("adds", False),
    "self.a[x] = self.a.get(x, 0) + 1": ("adds", False),
    "self.a.setdefault(x, []).extend(x)": ("adds", False),
    "own = self.a['k']\n        own.append(x)": ("adds", False),
    "self.a = torch.cat([self.a, x])": ("joins", False),
    "self.a = max(x, self.a)": ("max", False),
    "if x < self.a:\n            self.a = x": ("min", False),
    "self.a[x] = 1": ("stores", False),
    "self.a = x\n        return self.a * 2": ("puts reads", False),
    "self.a += x\n        self.b = self.a / self.n": ("adds ignores", False),
    "self.a = 0.9 * self.a + x": ("puts reads", True),
    "self.a += x - self.a": ("adds reads", True),
    "self.a = torch.cat([self.a, x])[-9:]": ("puts reads", True),
    "self.a += 1\n        return x * self.a": ("adds reads", True),
    "self.a += 1\n        self.log('a', self.a)": ("adds logs", True),
    "self.a += x\n        if x:\n            self.a = 0": ("adds puts reads", True),
    "if self.a is None:\n            self.a = x": ("awaits puts", True),
}


@pytest.mark.parametrize(("number", "line"), [*enumerate(CASES)])
def test_only_known_ways_of_adding_are_no_reads(number, line, monkeypatch):
    Path(f"site{number}.py").write_text(
        f"class A:\n    def training_step(self, x):\n        {line}\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    code = importlib.import_module(f"site{number}").A.training_step.__code__
    found = sites_in([code], [], "a")
    assert (" ".join(sorted({it.use for it in found})), any(found.values())) == CASES[line]
