"""Fits without a barrier stage, as under dynamic allocation."""

import os
import signal
from contextlib import ExitStack, closing

import pytest
import zmq

from sparknorm import nn
from sparknorm.errors import CommunicationError, DataError, SparknormWarning
from sparknorm.spark.internals import is_connect
from sparknorm.spark.training import cluster, launch
from sparknorm.spark.training.channel import Channel, Credentials
from sparknorm.spark.training.roll_call import Attendance, RollCall, TooFewWorkersError
from tests.optim.support import mlp
from tests.spark.support import table
from tests.spark.test_training import X, Y, classifier, on_arrays, saboteur


@pytest.fixture
def hall():
    """Opens a roll call, and gives it with a function through which a worker of some rank comes."""
    credentials = Credentials()
    with ExitStack() as stack:

        def channel(*options):
            return stack.enter_context(closing(Channel(credentials, "127.0.0.1", *options)))

        def open_for(workers, patience=60):
            driver = channel(None, zmq.ROUTER)
            roll_call = RollCall(driver, workers, patience, 60)
            stack.enter_context(roll_call.running())

            def arrive(rank):
                own = channel()
                return Attendance(own, driver.endpoint, rank), own

            return roll_call, arrive

        yield open_for


def test_workers_learn_of_each_other_in_rank_order_and_a_late_copy_is_ignored(hall):
    roll_call, arrive = hall(2)
    (second, b), (first, a) = arrive(1), arrive(0)
    assert first.endpoints(60) == second.endpoints(60) == [a.endpoint, b.endpoint]
    arrive(1)[1].close()
    for worker, channel in ((first, a), (second, b)):
        worker.leave(None)
        channel.close()
    with pytest.raises(TimeoutError):
        roll_call.trouble.result(0.5)


def test_the_wait_for_workers_is_bounded(hall):
    roll_call, arrive = hall(3, patience=1)
    arrive(0), arrive(2)
    shortage = roll_call.trouble.exception(60)
    assert (type(shortage), shortage.workers) == (TooFewWorkersError, 2)


@pytest.mark.parametrize("error", [None, DataError("a bad row")], ids=["vanishes", "fails"])
def test_the_driver_learns_how_a_worker_ends(hall, error):
    roll_call, arrive = hall(2)
    _, (worker, channel) = arrive(0), arrive(1)
    worker.endpoints(60)
    if error:
        worker.leave(error)
    channel.close()
    with pytest.raises(type(error) if error else CommunicationError, match=r"bad row|worker 1 of"):
        roll_call.trouble.result(60)


def test_a_driver_out_of_reach_is_named():
    with closing(Channel(Credentials(), "127.0.0.1", None, zmq.ROUTER)) as silent:
        worker = Attendance(silent, silent.endpoint, 0)
        with pytest.raises(CommunicationError, match=r"driver does not answer.*sparknorm\.ports"):
            worker.endpoints(0.2)


@pytest.fixture
def df(spark):
    return table(spark, X, label=Y)


@pytest.fixture
def dynamic(spark, monkeypatch):
    if is_connect(spark):
        pytest.skip("workers cannot reach the client")
    monkeypatch.setattr(cluster, "allocates_dynamically", lambda spark: True)


@pytest.mark.oldest
def test_a_fit_goes_on_after_a_worker_is_killed(df, dynamic, tmp_path):
    net = mlp().add(saboteur(tmp_path / "struck", lambda: os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.warns(SparknormWarning, match=r"starting again.*lost \(worker 1 of 2"):
        model = classifier(net).fit(df)
    assert model.module == on_arrays(net).module


@pytest.mark.slow
def test_a_fit_takes_the_workers_that_arrive(df, dynamic):
    net = mlp()
    with pytest.warns(SparknormWarning, match=r"numWorkers is 6, but \d arrived within 15 s"):
        model = classifier(net, numWorkers=6, workerWait=15).fit(df)
    assert model.module == on_arrays(net).module


@pytest.mark.connect
def test_after_a_refused_barrier_ordinary_tasks_train(spark, df, monkeypatch, recwarn):
    start = launch.in_background

    def refuse():
        monkeypatch.undo()
        raise RuntimeError(
            "[SPARK-24942]: Barrier execution mode does not support dynamic resource allocation "
            "for now. You can disable dynamic resource allocation by setting Spark conf"
        )

    monkeypatch.setattr(launch, "in_background", lambda spark, action: start(spark, refuse))
    assert len(classifier(nn.Linear(4, 3)).fit(df).history) == 2
    fell_back = any("training the same model on 1" in str(each.message) for each in recwarn)
    assert fell_back == is_connect(spark)
