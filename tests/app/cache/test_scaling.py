"""The oracle is `nn.Embedding` in the same training loop."""

import pytest

import kernelyard as ky

torch = pytest.importorskip("torch")
pytest.importorskip("torch.utils.checkpoint")


@pytest.fixture
def embeddings(table):
    """Ours and PyTorch's, with the same rows."""
    with table(dim=2, optimizer={"kind": "sgd", "lr": 0.1}) as rows:
        weight = torch.tensor(rows.pull(range(4)))
        yield ky.Embedding(rows), torch.nn.Embedding.from_pretrained(weight, freeze=False)


def train(embedding, overflow=None, passes=1, unscale=False, fused=False, checkpoint=False, enabled=True):
    """Takes three steps, of which the second may overflow. Returns the rows, the head and the scale."""
    head = torch.nn.Parameter(torch.tensor([0.5, -2.0]))
    optimizer = torch.optim.SGD([head, *embedding.parameters()], lr=0.1, fused=fused)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=enabled)

    def loss_of(head, step):
        rows = embedding(torch.tensor([step, 3, 3]))
        scaled_head = head * 1
        if step == 1 and overflow and rows.requires_grad:
            {"rows": rows, "head": scaled_head}[overflow].register_hook(lambda gradient: gradient * torch.inf)
        return ((rows * scaled_head).sum() - 1).square()

    for step in range(3):
        optimizer.zero_grad()
        for _ in range(passes):
            if checkpoint:
                loss = torch.utils.checkpoint.checkpoint(loss_of, head, step, use_reentrant=True)
            else:
                loss = loss_of(head, step)
            scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return embedding(torch.arange(4)).detach(), head.detach(), scaler.get_scale()


@pytest.mark.parametrize("overflow", [None, "rows", "head"])
@pytest.mark.parametrize(
    "loop", [{}, {"passes": 2}, {"unscale": True}, {"fused": True}, {"checkpoint": True}]
)
def test_a_scaled_loop_takes_and_skips_the_steps_that_pytorch_does(embeddings, loop, overflow):
    ours, theirs = (train(embedding, overflow, **loop) for embedding in embeddings)
    torch.testing.assert_close(ours, theirs)


def test_a_disabled_scaler_changes_nothing(embeddings):
    torch.testing.assert_close(*(train(embedding, enabled=False) for embedding in embeddings))


@pytest.mark.parametrize("optimized", ["only the table", "only another weight"])
def test_the_step_is_unscaled_whatever_the_optimizer_holds(table, optimized):
    rows = table(dim=1, init="zeros", optimizer={"kind": "sgd", "lr": 0.1})
    bag = ky.EmbeddingBag(rows)
    other = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD(bag.parameters() if optimized == "only the table" else [other], lr=0.1)
    scaler = torch.amp.GradScaler("cpu")
    torch.autograd.backward(scaler.scale([bag(torch.tensor([[1]])).sum(), other * 2]))
    scaler.step(optimizer)
    assert rows.pull([1]).item() == pytest.approx(-0.1)
    bag(torch.tensor([[2]])).sum().backward()  # a later pass with no scaling steps at once
    assert rows.pull([2]).item() == pytest.approx(-0.1)


def test_a_subclass_with_its_own_scale_and_a_loop_with_its_own_step_are_followed(table):
    class Scaler(torch.amp.GradScaler):
        def scale(self, outputs):
            self._lazy_init_scale_growth_tracker(outputs.device)
            return outputs * self._scale

    rows = table(dim=1, init="zeros", optimizer={"kind": "sgd", "lr": 0.1})
    embedding = ky.Embedding(rows)
    optimizer = torch.optim.SGD(embedding.parameters())
    scaler = Scaler("cpu")
    scaler.scale(embedding(torch.tensor(1)).sum()).backward()
    scaler.unscale_(optimizer)
    optimizer.step()
    scaler.update()
    assert rows.pull([1]).item() == pytest.approx(-0.1)
