import pytest
import torch

from groundrod.runtime import Refusal
from groundrod.runtime.adapter.compat.views import CopyingViews


def features():
    return torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)


def test_view_copies_only_where_it_would_fail():
    views, tensor = CopyingViews(), features()
    with views.installed():
        assert torch.equal(tensor.view(2, -1), tensor.flatten(1))
        assert tensor.view(2, 3, 20).data_ptr() == tensor.data_ptr()
        with pytest.raises(RuntimeError, match="invalid for input"):
            tensor.view(7, -1)
    views.check()
    with pytest.raises(RuntimeError, match="not compatible"):
        tensor.view(2, -1)


@pytest.mark.parametrize("written", [0, 1])
def test_write_that_a_view_would_have_shared_is_refused(written):
    views, tensor = CopyingViews(), features()
    with views.installed():
        (tensor, tensor.view(2, -1))[written].zero_()
    with pytest.raises(Refusal, match=r"\(2, 3, 4, 5\).*in place"):
        views.check()


@pytest.mark.in_fork
@pytest.mark.parametrize("writes", [False, True])
def test_compiled_code_copies_too(writes):
    def flat(tensor):
        tensor = tensor + 1
        rows = tensor.view(2, -1)
        return rows.mul_(2).sum() + tensor.sum() if writes else rows

    views, tensor = CopyingViews(), features()
    with views.installed():
        result = torch.compile(flat, backend="aot_eager")(tensor)
    if writes:
        with pytest.raises(Refusal, match="in place"):
            views.check()
    else:
        views.check()
        assert torch.equal(result, tensor.flatten(1) + 1)
