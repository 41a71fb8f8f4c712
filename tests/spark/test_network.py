"""The links between workers, on loopback and without a JVM."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import zmq
from numpy.testing import assert_array_equal

from sparknorm.collective import ALONE
from sparknorm.errors import CommunicationError, DataError
from sparknorm.spark.training import addresses, checkpoint_place, cluster, meeting, shared_memory
from sparknorm.spark.training.channel import Channel, Credentials
from sparknorm.spark.training.driver_link import Listener, driver_link
from sparknorm.spark.training.peers import Peers


@pytest.fixture
def mesh():
    with ExitStack() as stack:

        def build(size, credentials, timeout=20):
            channels = [
                stack.enter_context(closing(Channel(credentials, "127.0.0.1"))) for _ in range(size)
            ]
            endpoints = [channel.endpoint for channel in channels]
            return [
                Peers(rank, channel, endpoints, timeout) for rank, channel in enumerate(channels)
            ], endpoints

        yield build


def summed(ranks, length):
    def work(peers):
        values = np.full(length, peers.rank + 1, np.float32)
        peers.all_reduce(values)
        return set(values.tolist())

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(work, ranks))


@pytest.mark.parametrize("encrypt", [False, True])
def test_strangers_are_turned_away_while_the_work_goes_on(mesh, encrypt):
    ranks, endpoints = mesh(3, Credentials(encrypt))
    assert summed(ranks, 2) == [{6}] * 3
    with closing(Channel(Credentials(encrypt), "127.0.0.1")) as stranger, zmq.Context() as context:
        wrong_secret = stranger._socket(zmq.PUSH, endpoints[0])
        stranger._prove(wrong_secret, endpoints[0])
        no_secret = context.socket(zmq.PUSH)
        for link in (wrong_secret, no_secret):
            link.linger, link.reconnect_ivl = 0, -1
            with link.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
                link.connect(endpoints[0])
                with suppress(zmq.Again):  # already turned away
                    link.send(b"\x01\0\0\0\x01\0\0\0DataError planted", zmq.DONTWAIT)
                assert monitor.poll(20_000)
                link.disable_monitor()
        no_secret.close()
    assert summed(ranks, 100_000) == [{6}] * 3


def test_an_overheard_proof_cannot_be_used_again():
    credentials = Credentials()
    with closing(Channel(credentials, "127.0.0.1")) as channel:
        offered = [b"nonce", credentials.proof(channel.endpoint, b"nonce").hex().encode()]
        assert [channel._admits(offered), channel._admits(offered)] == [True, False]


def share_memory(ranks):
    if not shared_memory.AVAILABLE:
        pytest.skip("needs Linux on x86-64")
    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(Peers.share_memory, ranks))


def test_workers_on_one_host_need_no_socket(mesh):
    ranks, _ = mesh(3, Credentials())
    share_memory(ranks)
    for peers in ranks:
        for link in peers._links.values():
            link.close()
    for length in (1, 2, 100_000, 7):
        assert summed(ranks, length) == [{6}] * 3


def test_messages_keep_their_order_over_memory_and_sockets(mesh, monkeypatch):
    monkeypatch.setattr(shared_memory, "MESSAGE_BYTES", 4096)
    opened = shared_memory.pipe_from
    # Rank 2 sees no one's memory, as on another host.
    monkeypatch.setattr(
        shared_memory, "pipe_from", lambda place, rank: opened(place, rank) if rank < 2 else None
    )
    ranks, _ = mesh(3, Credentials())
    share_memory(ranks)
    lengths = np.random.default_rng(0).choice([0, 1, 512, 513, 5000], (200, 3))

    def work(peers):
        for step, row in enumerate(lengths):
            heard = peers.all_gather(np.full(row[peers.rank], step + peers.rank / 4))
            for rank, values in enumerate(heard):
                assert_array_equal(values, np.full(row[rank], step + rank / 4))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, ranks))


def test_an_address_from_another_host_opens_no_other_file(tmp_path):
    with (tmp_path / "other").open("w") as file:
        assert shared_memory.pipe_from(f"/proc/self/fd/{file.fileno()} sparknorm-0", 0) is None
    assert shared_memory.pipe_from("", 0) is None


@pytest.mark.parametrize("on_one_host", [False, True])
def test_a_peer_that_has_gone_is_named_long_before_the_timeout(mesh, on_one_host, monkeypatch):
    monkeypatch.setattr("sparknorm.spark.training.peers._SECONDS_FOR_LAST_MESSAGE", 0)
    ranks, endpoints = mesh(2, Credentials())
    assert summed(ranks, 1) == [{3}] * 2
    if on_one_host:
        share_memory(ranks)
    ranks[1]._inbox.close()
    with pytest.raises(CommunicationError, match=rf"lost \(worker 1 of 2, at {endpoints[1]}"):
        ranks[0].all_gather(np.zeros(1))


@pytest.mark.parametrize("on_one_host", [False, True])
def test_a_silent_peer_is_named_with_the_settings(mesh, on_one_host):
    ranks, endpoints = mesh(2, Credentials(), timeout=1)
    if on_one_host:
        share_memory(ranks)
    with pytest.raises(CommunicationError, match=f"worker 1 at {endpoints[1]} .*SPARK_LOCAL_IP"):
        ranks[0].all_gather(np.zeros(1))


@pytest.mark.parametrize("on_one_host", [False, True])
def test_an_error_reaches_the_peers_as_itself(mesh, on_one_host):
    ranks, _ = mesh(2, Credentials())
    if on_one_host:
        share_memory(ranks)
    ranks[1].abort(DataError("the real cause"))
    with pytest.raises(DataError, match=r"^the real cause$"):
        ranks[0].all_gather(np.zeros(1))


def test_a_name_that_resolves_to_loopback_is_not_advertised_to_other_hosts(monkeypatch):
    monkeypatch.delenv("SPARK_LOCAL_IP", raising=False)
    names = {"here": "127.0.1.1", "localhost": "127.0.0.1", "there": "203.0.113.9"}
    lookups = names.__getitem__, {"203.0.113.9": "203.0.113.8"}.__getitem__
    assert addresses.own_address("here", ["here", "there"], *lookups) == "203.0.113.8"
    assert addresses.own_address("there", ["here", "there"], *lookups) == "203.0.113.9"
    assert addresses.own_address("here", ["here", "localhost"], *lookups) == "127.0.1.1"


def test_the_network_follows_sparks_settings():
    class Session:
        def __init__(self, conf):
            self.conf = conf

    plain = cluster.network_of(Session({"spark.master": "local[2]"}), 1)
    assert (plain.local, plain.credentials.encrypt, plain.ports) == (True, False, None)
    settings = {"spark.network.crypto.enabled": "true", "spark.sparknorm.ports": "41000-41009"}
    secured = cluster.network_of(Session({"spark.master": "yarn", **settings}), 1)
    assert (secured.local, secured.credentials.encrypt, secured.ports) == (
        False,
        True,
        range(41000, 41010),
    )
    assert plain.credentials.secret != secured.credentials.secret
    apart = cluster.network_of(Session({cluster.SHARED_MEMORY_SETTING: "False"}), 1)
    assert (plain.shares_memory, apart.shares_memory) == (True, False)


@pytest.mark.parametrize("name", cluster._ENCRYPTION_SETTINGS)
def test_under_sparks_encryption_nothing_goes_through_shared_memory(name):
    network = cluster.network_of(SimpleNamespace(conf={name: "true"}), 1)
    assert (network.credentials.encrypt, network.shares_memory) == (True, False)


def driver_network(host, binds):
    conf = {"spark.master": "yarn", "spark.driver.host": host, "spark.driver.bindAddress": binds}
    return cluster.network_of(SimpleNamespace(conf=conf, sparkContext=object()), 20)


@pytest.mark.parametrize("binds", ["0.0.0.0", "::", "127.0.0.3"])
def test_the_driver_binds_one_address_and_advertises_another(binds, monkeypatch):
    monkeypatch.setattr(meeting, "Channel", lambda _, address, __, ___, host: (address, host))
    assert driver_network("driver.invalid", binds).driver_channel() == (binds, "driver.invalid")


def test_a_slow_callback_does_not_keep_the_worker_waiting():
    network, ended = driver_network("localhost", "127.0.0.1"), threading.Event()
    written, epochs = {}, []

    def stall(record):
        assert ended.wait(30)
        epochs.append(record["epoch"])

    def work():
        with driver_link(network, listener.contact) as link:
            for epoch in range(3):
                link.reporter({"epoch": epoch})
                link.write("checkpoint", bytes([epoch]))
        ended.set()

    listener = Listener(network, stall, SimpleNamespace(write=written.__setitem__))
    with closing(listener), ThreadPoolExecutor(1) as pool:
        assert listener.contact.endpoint.startswith("tcp://localhost:")
        listener.serve_until(pool.submit(work))
    assert (written, epochs) == ({"checkpoint": b"\2"}, [0, 1, 2])


@pytest.mark.parametrize(
    ("on_driver", "is_answered", "is_drivers"),
    [("mount/run", True, True), ("mount", True, True), ("", True, False), ("mount", False, False)],
)
def test_checkpoints_go_to_the_driver_unless_the_worker_has_more_of_their_path(
    on_driver, is_answered, is_drivers, tmp_path
):
    (tmp_path / "mount").mkdir()
    contact = SimpleNamespace(checkpoint_part=str(tmp_path / on_driver))
    link = SimpleNamespace(driver=contact, is_answered=is_answered)
    network = driver_network("localhost", "")
    files = checkpoint_place.on_worker(str(tmp_path / "mount/run"), link, network, ALONE)
    assert files is (link if is_drivers else None)
