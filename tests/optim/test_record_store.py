import os
import sys
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.errors import TrainingError
from sparknorm.optim.data.record_store import RecordStore
from sparknorm.optim.data.shard import Rows, RowTypes, Shard

RECORDS = np.frombuffer(b"".join(b"secret %03d" % i for i in range(100)), np.uint8).reshape(-1, 10)


@pytest.mark.parametrize("encrypt", [False, True])
def test_spilled_records_are_private_and_read_back(encrypt, rng):
    if encrypt:
        pytest.importorskip("cryptography")
    with closing(RecordStore(10, 35, None, encrypt)) as store:
        for part in np.array_split(RECORDS, 7):
            store.append(part)
        order = rng.permutation(100)
        assert_array_equal(store.take(order), RECORDS[order])
        store.read_into(run := np.empty((50, 10), np.uint8), 1)
        assert_array_equal(run, RECORDS[1:51])
        descriptor = store._file.fileno()
        assert (b"secret" not in os.pread(descriptor, 1000, 0)) == encrypt
        assert os.fstat(descriptor).st_mode & 0o077 == 0


def test_rows_that_cannot_be_encrypted_are_not_spilled(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers", None)
    store = RecordStore(10, 30, None, encrypt=True)
    store.append(RECORDS[:3])
    with pytest.raises(TrainingError, match=r"encryption is on.*cryptography"):
        store.append(RECORDS[3:])
    assert store._file is None


def test_rows_that_differ_in_the_sign_of_zero_are_stored_alike():
    shard = Shard(RowTypes(np.dtype("f4"), TensorType(FLOAT, (1,)), ()), 8, 1 << 20)
    zeros = np.array([0.0, -0.0])
    shard.append(Rows(zeros[:, None], zeros, zeros), np.zeros(2, np.int64))
    assert not any(np.signbit(part).any() for part in shard.take(np.arange(2)))
