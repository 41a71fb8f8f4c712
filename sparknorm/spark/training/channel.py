"""Authenticated ZeroMQ links. Only holders of the job's secret get past the handshake."""

import hashlib
import hmac
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

import zmq
from zmq.utils import z85

from sparknorm.errors import CommunicationError
from sparknorm.spark.training.addresses import SETTING, resolve

PORTS_SETTING = "spark.sparknorm.ports"

Socket: TypeAlias = "zmq.Socket[bytes]"

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_FLUSH_MILLISECONDS = 5000


@dataclass(frozen=True)
class Credentials:
    """The job's secret, which travels only inside Spark's own task closure.

    With `encrypt`, links use CURVE with a key pair made from it. Without, a sender proves it with
    an HMAC that is good for one connection to one endpoint, so an eavesdropper gains nothing.
    """

    encrypt: bool = False
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def key_pair(self) -> tuple[bytes, bytes]:
        private = z85.encode(hmac.digest(self.secret, b"curve", hashlib.sha256))
        return zmq.curve_public(private), private

    def proof(self, endpoint: str, nonce: bytes) -> bytes:
        return hmac.digest(self.secret, endpoint.encode() + b"\n" + nonce, hashlib.sha256)


class Channel:
    """An inbox of this process, and links to those of others.

    An inbox of the `kind` ROUTER can also answer, over links of the kind DEALER. It listens on
    `address`, and others know it by `advertised_host` if that is given.
    """

    def __init__(
        self,
        credentials: Credentials,
        address: str,
        ports: range | None = None,
        kind: int = zmq.PULL,
        advertised_host: str | None = None,
    ) -> None:
        self._credentials = credentials
        self._context = zmq.Context()
        self._links: list[Socket] = []
        self._used_nonces: set[bytes] = set()
        self.endpoint = ""
        requests = self._context.socket(zmq.REP)
        requests.linger = 0
        requests.bind(_ZAP_ENDPOINT)
        threading.Thread(target=self._answer, args=[requests], daemon=True).start()
        self.inbox = self._socket(kind, _url(address))
        self.inbox.zap_domain = b"sparknorm"
        if credentials.encrypt:
            self.inbox.curve_publickey, self.inbox.curve_secretkey = credentials.key_pair()
            self.inbox.curve_server = True
        else:
            self.inbox.plain_server = True
        try:
            limits = (
                {"min_port": ports.start, "max_port": ports.stop, "max_tries": 10 * len(ports)}
                if ports
                else {}
            )
            port = self.inbox.bind_to_random_port(_url(address), **limits)
        except zmq.ZMQBaseError as error:
            self.close()
            raise CommunicationError(
                f"cannot listen on {address} ({error}); check {SETTING} and {PORTS_SETTING}"
            ) from None
        self.endpoint = f"{_url(advertised_host or address)}:{port}"

    def _socket(self, kind: int, address: str) -> Socket:
        link: Socket = self._context.socket(kind)
        link.ipv6 = "[" in address
        link.linger = _FLUSH_MILLISECONDS
        self._links.append(link)
        return link

    def connect(self, endpoint: str, kind: int = zmq.PUSH) -> Socket:
        """A socket that sends to the inbox at `endpoint`, which must already listen."""
        url = f"{_url(resolve(host_of(endpoint)))}:{endpoint.rpartition(':')[2]}"
        link = self._socket(kind, url)
        # A link that came back after a cut could have lost messages without saying so.
        link.reconnect_ivl = -1
        self._prove(link, endpoint)
        link.connect(url)
        return link

    def _prove(self, link: Socket, endpoint: str) -> None:
        if self._credentials.encrypt:
            link.curve_publickey, link.curve_secretkey = self._credentials.key_pair()
            link.curve_serverkey = self._credentials.key_pair()[0]
        else:
            nonce = secrets.token_hex(16).encode()
            link.plain_username = nonce
            link.plain_password = self._credentials.proof(endpoint, nonce).hex().encode()

    def _answer(self, requests: Socket) -> None:
        """Answer ZeroMQ's question, for each new connection, whether to admit it."""
        with requests, suppress(zmq.ContextTerminated):
            while True:
                version, request, _, _, _, _, *offered = requests.recv_multipart()
                status = b"200" if self._admits(offered) else b"400"
                requests.send_multipart([version, request, status, b"", b"", b""])

    def _admits(self, offered: list[bytes]) -> bool:
        if self._credentials.encrypt:
            return hmac.compare_digest(z85.encode(offered[0]), self._credentials.key_pair()[0])
        nonce, password = offered
        expected = self._credentials.proof(self.endpoint, nonce).hex().encode()
        if nonce in self._used_nonces or not hmac.compare_digest(password, expected):
            return False
        self._used_nonces.add(nonce)
        return True

    def close(self) -> None:
        for link in self._links:
            link.close()
        self._context.term()


def is_closed(link: Socket) -> bool:
    """Whether the other end of a link has gone. One that never answered still counts as open."""
    return link.closed or not link.poll(0, zmq.POLLOUT)


def host_of(endpoint: str) -> str:
    return endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")


def _url(host: str) -> str:
    return f"tcp://[{host.strip('[]')}]" if ":" in host else f"tcp://{host}"
