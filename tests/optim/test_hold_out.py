import numpy as np

from sparknorm.optim.data.hold_out import HoldOut

HASHES = np.repeat([-5, 0, 9], 100)


def test_a_share_of_equal_rows_is_held_out_however_they_arrive():
    marked = np.zeros(300, bool)
    whole = HoldOut(0.1, seed=0)(HASHES, marked)
    assert whole.reshape(3, 100).sum(axis=1).tolist() == [10, 10, 10]
    pieces = map(HoldOut(0.1, seed=0), np.array_split(HASHES, 7), np.array_split(marked, 7))
    assert np.concatenate(list(pieces)).tolist() == whole.tolist()


def test_the_place_of_marked_copies_does_not_change_what_is_held_out():
    for seed in range(5):
        marked = np.tile(np.random.default_rng(seed).permutation(100) < 20, 3)
        held_out = HoldOut(0.1, seed=0)(HASHES, marked)
        assert held_out[marked].all()
        assert held_out.reshape(3, 100).sum(axis=1).tolist() == [28, 28, 28]
