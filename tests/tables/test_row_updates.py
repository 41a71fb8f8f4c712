import numpy as np
import pytest
import torch

from sparknorm import nn, optim
from sparknorm.collective import run_on_threads


def test_only_the_rows_of_a_batch_move_as_in_torch_s_sparse_adam(rng):
    layer = nn.Embedding(20, 3).astype(np.float64)
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(layer.weight), False, sparse=True)
    their_adam = torch.optim.SparseAdam(theirs.parameters(), 0.1)
    trainer = optim.Trainer(layer, optim.Adam(0.1, rule="caffe"), nn.MSE())
    for _ in range(6):
        ids, target = rng.integers(19, size=8), rng.normal(size=(8, 3))
        trainer.step(ids, target)
        their_adam.zero_grad()
        torch.nn.functional.mse_loss(theirs(torch.tensor(ids)), torch.tensor(target)).backward()
        their_adam.step()
    np.testing.assert_allclose(trainer.module.weight, theirs.weight.detach(), atol=1e-12)


def test_workers_send_as_much_for_a_large_table_as_for_a_small_one():
    def sent(rows):
        def work(collective):
            trainer = optim.Trainer(layer, optim.Adam(), nn.MSE(), collective)
            trainer.step(np.arange(4) + collective.rank, np.ones((4, 2)))
            return collective.bytes_sent

        layer = nn.Embedding(rows, 2)
        return run_on_threads(2, work)

    assert sent(10) == sent(100_000)


class TwoLookups(nn.Module):
    table: nn.Embedding = nn.child()

    def apply(self, x, ctx):
        (a, first), (b, second) = ctx.call(self.table, x[:, 0]), ctx.call(self.table, x[:, 1])
        return a * b, lambda g: np.column_stack([first(g * b), second(g * a)])


@pytest.mark.parametrize("workers", [2, 7])
def test_a_shared_table_trains_to_the_same_bits_on_any_workers_and_after_a_resume(
    workers, rng, tmp_path
):
    net, x, y = TwoLookups(nn.Embedding(50, 4)), rng.integers(50, size=(99, 2)), rng.random((99, 4))
    options = {"optimizer": optim.AdamW(0.1, clip_norm=0.1), "criterion": nn.MSE(), "batch_size": 9}
    expected = optim.fit(net, x, y, max_epochs=2, **options).module
    assert expected != net
    optim.fit(net, x, y, max_epochs=1, num_workers=workers, checkpoint_dir=tmp_path, **options)
    resumed = optim.fit(net, x, y, max_epochs=2, num_workers=3, checkpoint_dir=tmp_path, **options)
    assert resumed.module.fingerprint() == expected.fingerprint()
