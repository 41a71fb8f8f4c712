"""The links between workers, on loopback and without a JVM."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
import zmq

from sparknorm.errors import CommunicationError, DataError
from sparknorm.spark.training import addresses, cluster
from sparknorm.spark.training.channel import Channel, Credentials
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


def test_a_silent_peer_is_named_with_the_settings(mesh):
    ranks, endpoints = mesh(2, Credentials(), timeout=0.2)
    with pytest.raises(CommunicationError, match=f"worker 1 at {endpoints[1]} .*SPARK_LOCAL_IP"):
        ranks[0].all_gather(np.zeros(1))


def test_an_error_reaches_the_peers_as_itself(mesh):
    ranks, _ = mesh(2, Credentials())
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
