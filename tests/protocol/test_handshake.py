"""Whom a worker obeys, and how it is told where to find them."""

import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol import channel
from pytest_recbench.protocol.channel import Address, Channel, WrongSecretError, parse_address
from pytest_recbench.protocol.hosts import (
    Challenge,
)

SECRET = b"0123456789abcdef"
WAIT = 60


def test_a_worker_obeys_no_controller_that_lacks_the_secret():
    def reflect():
        impostor.send(Challenge(nonce="n"))
        impostor.send(impostor.receive(WAIT))

    left, right = socket.socketpair()
    with left, right:
        impostor = Channel(left)
        threading.Thread(target=reflect).start()
        with pytest.raises(WrongSecretError):
            channel.answer_controller(Channel(right), SECRET)


@given(st.from_regex(r"[a-z0-9.-]{1,20}|[0-9a-f]{1,4}::1", fullmatch=True), st.integers(1, 65535))
def test_an_address_reads_back_as_written(host, port):
    assert parse_address(str(Address(host, port))) == Address(host, port)


@pytest.mark.parametrize(
    "text", ["host", ":80", "host:", "host:0", "host:65536", "::1:80", "a b:1"]
)
def test_a_bad_address_is_refused(text):
    with pytest.raises(RecbenchError, match="expected HOST:PORT"):
        parse_address(text)
