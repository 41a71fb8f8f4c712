"""Fits without a barrier stage, as under dynamic allocation."""

import os
import signal
from contextlib import ExitStack, closing

import pytest
import zmq

from sparknorm import nn
from sparknorm.errors import CommunicationError, DataError, SparknormError, SparknormWarning
from sparknorm.spark.training import cluster, launch, roll_call_host
from sparknorm.spark.training.channel import Channel, Credentials, is_closed
from sparknorm.spark.training.failures import explained
from sparknorm.spark.training.meeting import Network
from sparknorm.spark.training.roll_call import Attendance, RollCall, TooFewWorkersError
from tests.deployment.support import wait_for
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
                return Attendance(own, driver.endpoint, rank, 60), own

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
    (waiting, _), _ = arrive(0), arrive(2)
    shortage = roll_call.trouble.exception(60)
    assert (type(shortage), shortage.workers) == (TooFewWorkersError, 2)
    with pytest.raises(SparknormError) as told:
        waiting.endpoints(60)
    from_spark = explained(RuntimeError(f"sparknorm.errors.SparknormError: {told.value}"), 3)
    assert (type(from_spark), from_spark.workers) == (TooFewWorkersError, 2)


@pytest.mark.parametrize("error", [None, DataError("a bad row")], ids=["vanishes", "fails"])
def test_the_host_and_a_retried_task_learn_how_a_worker_ends(hall, error):
    roll_call, arrive = hall(2)
    _, (worker, channel) = arrive(0), arrive(1)
    worker.endpoints(60)
    if error:
        worker.leave(error)
    channel.close()
    for learn in (lambda: roll_call.trouble.result(60), lambda: arrive(1)):
        with pytest.raises(type(error) if error else CommunicationError, match=r"bad row|1 of 2"):
            learn()


def test_a_host_out_of_reach_is_named():
    with (
        closing(Channel(Credentials(), "127.0.0.1", None, zmq.ROUTER)) as silent,
        pytest.raises(CommunicationError, match=r"point does not answer.*sparknorm\.ports"),
    ):
        Attendance(silent, silent.endpoint, 0, 0.2)


def test_a_hosting_process_admits_only_the_fits_workers_and_ends_with_them():
    network = Network(Credentials(), True, None, 60, False, None)
    host = roll_call_host.start(network, 2, 60, "")
    with ExitStack() as stack:
        stranger, *channels = (
            stack.enter_context(closing(Channel(credentials, "127.0.0.1")))
            for credentials in (Credentials(), network.credentials, network.credentials)
        )
        with pytest.raises(CommunicationError, match="does not answer"):
            Attendance(stranger, host, 0, 1)
        workers = [Attendance(channel, host, rank, 60) for rank, channel in enumerate(channels)]
        watcher = channels[0].connect(host, zmq.DEALER)
        for worker in workers:
            assert worker.endpoints(60) == [channel.endpoint for channel in channels]
            worker.leave(None)
        wait_for(lambda: is_closed(watcher), 20)


@pytest.fixture
def df(spark):
    return table(spark, X, label=Y)


@pytest.fixture
def dynamic(monkeypatch):
    monkeypatch.setattr(cluster, "allocates_dynamically", lambda spark: True)


@pytest.mark.oldest
@pytest.mark.connect
def test_a_fit_goes_on_after_a_worker_is_killed(df, dynamic, tmp_path):
    net = mlp().add(saboteur(tmp_path / "struck", lambda: os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.warns(SparknormWarning, match=r"starting again.*lost \(worker 1 of 2"):
        model = classifier(net).fit(df)
    assert model.module == on_arrays(net).module


@pytest.mark.slow
def test_a_workers_error_comes_through_a_roll_call_on_an_executor(
    df, dynamic, tmp_path, monkeypatch
):
    def fail():
        raise DataError("only once")

    monkeypatch.setattr(cluster, "driver_address", lambda spark, local: None)
    with pytest.raises(DataError, match=r"^only once$"):
        classifier(mlp().add(saboteur(tmp_path / "struck", fail))).fit(df)


@pytest.mark.slow
def test_a_fit_takes_the_workers_that_arrive(df, dynamic):
    net = mlp()
    with pytest.warns(SparknormWarning, match=r"numWorkers is 6, but \d arrived within 15 s"):
        model = classifier(net, numWorkers=6, workerWait=15).fit(df)
    assert model.module == on_arrays(net).module


@pytest.mark.connect
def test_after_a_refused_barrier_ordinary_tasks_train(df, monkeypatch, recwarn):
    start = launch.in_background

    def refuse():
        monkeypatch.undo()
        raise RuntimeError(
            "[SPARK-24942]: Barrier execution mode does not support dynamic resource allocation "
            "for now. You can disable dynamic resource allocation by setting Spark conf"
        )

    monkeypatch.setattr(launch, "in_background", lambda spark, action: start(spark, refuse))
    assert len(classifier(nn.Linear(4, 3)).fit(df).history) == 2
    assert not [each for each in recwarn if "the same model on" in str(each.message)]
