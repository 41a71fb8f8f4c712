import numpy as np

from sparknorm.optim.data.hold_out import HoldOut, copies_together

HASHES = np.repeat([-5, 0, 9], 100)


def test_a_share_of_equal_rows_is_held_out_however_they_arrive():
    marked = np.zeros(300, bool)
    whole = HoldOut(0.1, seed=0, together=1)(HASHES, marked)
    assert whole.reshape(3, 100).sum(axis=1).tolist() == [10, 10, 10]
    pieces = map(
        HoldOut(0.1, seed=0, together=1), np.array_split(HASHES, 7), np.array_split(marked, 7)
    )
    assert np.concatenate(list(pieces)).tolist() == whole.tolist()


def test_the_place_of_marked_copies_does_not_change_what_is_held_out():
    for seed in range(5):
        marked = np.tile(np.random.default_rng(seed).permutation(100) < 20, 3)
        held_out = HoldOut(0.1, seed=0, together=1)(HASHES, marked)
        assert held_out[marked].all()
        assert held_out.reshape(3, 100).sum(axis=1).tolist() == [28, 28, 28]


def test_duplicates_fall_on_one_side_and_a_frequent_row_on_both():
    hashes = np.append(np.repeat(np.arange(1000), 5), np.full(500, 1000))
    held_out = HoldOut(0.1, seed=0, together=20)(hashes, np.zeros(len(hashes), bool))
    by_row = held_out[:5000].reshape(1000, 5).sum(axis=1)
    assert set(by_row) == {0, 5}
    assert 70 < np.count_nonzero(by_row) < 130
    assert 45 < held_out[5000:].sum() < 70


def test_equal_rows_are_duplicates_only_where_chance_seldom_makes_them():
    assert copies_together(5000, [1 / 1000] * 3) == 100
    assert copies_together(5000, [1 / 100, 1 / 2]) == 1
