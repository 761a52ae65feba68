import pytest
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention

from groundrod.runtime.adapter.compat import dropout_masks
from groundrod.runtime.adapter.compat.dropout_masks import draw_masks_as_integers


def drawn():
    torch.manual_seed(0)
    own, rows = torch.Generator().manual_seed(1), torch.rand(4, 2, 96, 96, requires_grad=True)
    for p in (0, 1e-9, 0.1, 0.5, 1):
        yield torch.empty(2**14).bernoulli_(p, generator=own)
    yield torch.empty(2**20 + 3).bernoulli_()
    yield from (torch.empty(2**14, dtype=it).bernoulli_(0.3) for it in (torch.bool, torch.double))
    for each in (rows, rows.mT, rows[:, :, ::2], rows.to(memory_format=torch.channels_last)):
        yield (dropped := dropout(each, 0.2))
        yield from torch.autograd.grad(dropped.sum(), rows)
    yield scaled_dot_product_attention(rows, rows, rows, dropout_p=0.1)
    yield torch.func.grad(lambda it: dropout(it).sum())(rows.detach())
    yield torch.vmap(dropout, randomness="different")(rows.detach())
    with torch.inference_mode():
        yield dropout(rows)
    yield from (torch.get_rng_state(), own.get_state())


@pytest.mark.in_fork
def test_every_mask_and_every_later_number_is_the_same():
    expected = [*drawn()]
    draw_masks_as_integers()
    assert [torch.equal(*it) for it in zip(drawn(), expected, strict=True)] == [True] * 22
    with pytest.raises(RuntimeError, match="expects p to be in"):
        torch.empty(2**14).bernoulli_(2)


@pytest.mark.in_fork
def test_it_is_used_only_where_torch_draws_alike(monkeypatch):
    def draws_integers():
        with torch.profiler.profile() as profile:
            dropout(torch.ones(2**14))
        return any(it.name == "aten::random_" for it in profile.events())

    with monkeypatch.context() as patch:
        patch.setattr(dropout_masks, "_BITS", 2**24)
        assert draw_masks_as_integers.__wrapped__() is None
    assert not draws_integers()
    assert (draw_masks_as_integers() is not None) == draws_integers()
