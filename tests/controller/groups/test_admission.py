"""Who gets past the controller's port, and who gets a seat."""

import contextlib
import queue
import socket
import struct

import psutil
import pytest

from pytest_recbench.controller.groups.cluster import Cluster, ClusterOptions, Listener
from pytest_recbench.controller.groups.hosts import Devices
from pytest_recbench.errors import RecbenchError
from pytest_recbench.plugin.options import DEFAULT_LISTEN
from pytest_recbench.protocol.channel import (
    Address,
    Channel,
    ChannelError,
    WrongSecretError,
    _sign,
    answer_controller,
    parse_address,
)
from pytest_recbench.protocol.environment import free_port
from pytest_recbench.protocol.hosts import (
    Admitted,
    Challenge,
    Goodbye,
    Join,
    Proof,
    Refused,
)
from pytest_recbench.protocol.software import own_software

SECRET = b"0123456789abcdef"
WAIT = 60


ADMITTED = Admitted(started_in="/", project=[])


@pytest.fixture
def address():
    return Address("127.0.0.1", free_port("127.0.0.1"))


@pytest.fixture
def dial(address):
    with contextlib.ExitStack() as sockets:
        yield lambda: sockets.enter_context(socket.create_connection((address.host, address.port)))


@pytest.fixture
def welcomed(address):
    arrivals = queue.SimpleQueue()

    def welcome(channel, message, _):
        arrivals.put(message)
        channel.close()

    with contextlib.closing(Listener(address, SECRET, welcome)):
        yield arrivals


def assert_only_a_worker_gets_through(welcomed, dial):
    worker = Channel(dial())
    answer_controller(worker, SECRET)
    worker.send(Refused(reason="from the worker"))
    assert welcomed.get(timeout=WAIT) == Refused(reason="from the worker")
    assert welcomed.empty()


def test_a_wrong_secret_gets_no_message_through(welcomed, dial):
    with pytest.raises(WrongSecretError):
        answer_controller(Channel(dial()), SECRET + b"x")
    assert_only_a_worker_gets_through(welcomed, dial)


@pytest.mark.parametrize(
    "first",
    [struct.pack("!I", 2**20), b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\x0aGoodbye {}"],
    ids=["oversized", "http", "message"],
)
def test_a_stranger_who_sends_no_proof_is_cut_off(welcomed, dial, first):
    stranger = Channel(sock := dial())
    assert isinstance(stranger.receive(WAIT), Challenge)
    sock.sendall(first)
    with pytest.raises(ChannelError, match=r"closed|reset"):
        stranger.receive(WAIT)
    assert_only_a_worker_gets_through(welcomed, dial)


def test_a_silent_connection_holds_nobody_up(welcomed, dial):
    silent = dial()
    assert_only_a_worker_gets_through(welcomed, dial)
    assert isinstance(Channel(silent).receive(WAIT), Challenge)


def test_a_recorded_proof_is_of_no_use_on_another_connection(welcomed, dial):
    first, second = Channel(dial()), Channel(dial())
    nonce = first.receive(WAIT).nonce
    second.receive(WAIT)
    proof = Proof(nonce="n", digest=_sign(SECRET, "worker", nonce, "n"))
    for channel, answer in ((first, Proof), (second, Refused)):
        channel.send(proof)
        assert isinstance(channel.receive(WAIT), answer)


def test_the_port_is_on_loopback_unless_asked(welcomed, address):
    assert parse_address(DEFAULT_LISTEN).host == "127.0.0.1"
    own = psutil.Process().net_connections()
    assert {c.laddr.ip for c in own if c.laddr.port == address.port} == {"127.0.0.1"}


def test_a_port_that_is_taken_is_an_error(welcomed, address):
    with pytest.raises(RecbenchError, match="cannot listen on"):
        Listener(address, SECRET, print)


@pytest.fixture
def cluster(address):
    options = ClusterOptions(address, WAIT, None)
    with contextlib.closing(
        Cluster(options, SECRET, Devices("cuda", 8, hosts=2), ADMITTED)
    ) as cluster:
        cluster.prepare(runtimes=[])
        yield cluster


@pytest.fixture
def join(cluster, dial):
    def join(name, at="192.0.2.1", **changes):
        channel = Channel(dial())
        answer_controller(channel, SECRET)
        offer = {"order": 0, "slots": 4, "gpus": 4, "software": own_software(), **changes}
        channel.send(Join(name=name, address=at, **offer))
        return channel, channel.receive(WAIT)

    return join


def with_torch_build(build):
    software = own_software()
    version = f"{software.versions['torch'].partition('+')[0]}+{build}"
    return software.model_copy(update={"versions": {**software.versions, "torch": version}})


def test_a_host_with_too_few_gpus_is_refused(join):
    assert "it sees 1 GPU, and the run needs 4" in join("a", gpus=1)[1].reason


def test_a_host_with_too_few_slots_is_refused(join):
    assert "--nproc-per-node is 2" in join("a", slots=2)[1].reason


def test_a_host_with_another_commit_of_the_plugin_is_refused(join):
    other_commit = own_software().model_copy(update={"plugin": "other"})
    assert "another commit of pytest-recbench" in join("a", software=other_commit)[1].reason


def test_hosts_must_have_the_same_build_of_torch_as_each_other(join):
    assert join("a", software=with_torch_build("cu130"))[1] == ADMITTED
    assert "+cu126, not" in join("b", software=with_torch_build("cu126"))[1].reason
    assert join("b", software=with_torch_build("cu130"))[1] == ADMITTED


def test_a_spare_host_is_told_to_try_again(join):
    join("a"), join("b")
    assert join("spare")[1].retry


def test_seats_go_to_hosts_that_fit_in_torchruns_order(cluster, join):
    join("unfit", gpus=1), join("a", order=1), join("b"), join("spare")
    assert [host.join.name for host in cluster.hosts(2, print)] == ["b", "a"]


def test_closing_the_cluster_says_goodbye(cluster, join):
    channel, _ = join("a")
    join("b")
    cluster.hosts(2, print)
    cluster.close()
    assert channel.receive(WAIT) == Goodbye()
