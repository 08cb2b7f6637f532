"""TLS, client certificates and tokens."""

import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import ballast
import stock
from ballast import _gguf
from checks import eventually, fails
from stock import SERVING, Stream, bearer, ends, refusal

USER, ADMIN = "user-s3cret", "admin-s3cret"
OPEN = {"Check", "Watch", "ServerReflectionInfo", "ServerLive", "ServerReady"}
MANAGE = {"LoadWeights", "PublishModel", "UnpublishModel", "ListWorkspaces"}
MANAGE |= {f"{verb}Weights" for verb in ("Pin", "Unpin", "Prefetch", "Evict")}


@pytest.fixture
def tokens(tmp_path) -> Path:
    (tmp_path / "tokens").write_text(f"compute {USER}\nmanage {ADMIN}\n")
    return tmp_path / "tokens"


def replace(path: Path, text: str) -> None:
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def outcome(channel, path: str, metadata) -> str:
    """How a call with one empty request begins."""
    call = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=30)
    try:
        next(call)
    except grpc.RpcError as error:
        return error.code().name
    call.cancel()
    return "OK"


def test_every_method_that_reflection_lists_is_served_to_its_role(start_server, connect, tokens):
    server = start_server(token_file=tokens, log_level="debug")
    channel = connect(server)
    database = ProtoReflectionDescriptorDatabase(channel)
    services = [DescriptorPool(database).FindServiceByName(s) for s in database.get_services()]
    methods = {f"/{s.full_name}/{m.name}": m.name for s in services for m in s.methods}
    assert {"Linear", "ModelInfer", *OPEN, *MANAGE} <= set(methods.values())
    refusals = {"UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED"}
    for path, name in methods.items():
        for nobody in ([], bearer(""), bearer(USER[:-1]), [("authorization", ADMIN)]):
            assert outcome(channel, path, nobody) == ("OK" if name in OPEN else "UNAUTHENTICATED")
        as_user = outcome(channel, path, bearer(USER))
        assert as_user == "PERMISSION_DENIED" if name in MANAGE else as_user not in refusals, name
        assert outcome(channel, path, bearer(ADMIN)) not in refusals, name
    server.stop()
    assert "UNAUTHENTICATED" in "".join(server.log)
    assert "s3cre" not in "".join(server.log)


def test_compute_role_may_look_at_a_file_but_not_load_it(start_server, tokens, tmp_path):
    _gguf.write(tmp_path / "m.gguf", {"w": np.ones((2, 2), np.float32)}, {"answer": 42})
    with ballast.Client(start_server(token_file=tokens).address, token=USER) as client:
        assert client.load(tmp_path / "m.gguf", validate_only=True).metadata["answer"] == 42
        with fails("PERMISSION_DENIED", "manage"):
            client.load(tmp_path / "m.gguf")
        assert client.weights() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_token_file_as_editors_save_it(start_server, connect, tokens, encoding, end):
    lines = [f"Manage\t{ADMIN} ", "", "# a comment", f'  compute\xa0 "{USER}"  # the web tier']
    tokens.write_bytes(end.join(lines).encode(encoding))
    channel = connect(start_server(token_file=tokens))
    stock.upload_ones(channel, metadata=bearer(ADMIN))
    Stream(channel, metadata=[("authorization", f"bearer {USER}")]).works()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("\n# none\n", "no tokens"),
        (f"\n{ADMIN}\n", "line 2"),
        (f"{ADMIN} manage", "line 1"),
        (f"manage {ADMIN} more", "without spaces"),
    ],
)
def test_bad_token_file_is_a_failed_start_that_quotes_no_token(ballastd, tokens, text, says):
    tokens.write_text(text)
    message = refusal(ballastd, "--token_file", tokens)
    assert says in message and ADMIN not in message


def test_revoked_token_loses_its_open_streams(start_server, connect, tokens):
    server = start_server(token_file=tokens, reload_interval="100ms")
    channel = connect(server)
    stock.upload_ones(channel, metadata=bearer(ADMIN))
    stream = Stream(channel, metadata=bearer(USER)).works()
    sending = stock.half_sent(channel, stock.MIB_ROWS, metadata=bearer(USER))
    stock.gauge_is(server, "inflight_bytes", 1 << 20)
    replace(tokens, "compute another")
    with ends("UNAUTHENTICATED"):
        sending.reply()
    with ends("UNAVAILABLE", "tokens have changed"):
        stream.reply()
    with ends("UNAUTHENTICATED"):
        Stream(channel, metadata=bearer(USER)).works()
    Stream(channel, metadata=bearer("another")).works()


FAULTS = {
    "a typo": lambda path: replace(path, f"manage {ADMIN}\ncomptue another\n"),
    "no tokens": lambda path: replace(path, "# none\n"),
    "no bytes": lambda path: replace(path, ""),
    "not text": lambda path: path.write_bytes(b"\xe9\x00\x01"),
    "no file": Path.unlink,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_token_file_with_a_fault_lets_nobody_in_until_it_is_mended(
    start_server, connect, tokens, fault
):
    server = start_server(token_file=tokens, reload_interval="100ms")
    channel = connect(server)
    stock.upload_ones(channel, metadata=bearer(ADMIN))
    stream = Stream(channel, metadata=bearer(USER)).works()
    FAULTS[fault](tokens)
    with ends("UNAVAILABLE", "tokens have changed"):
        stream.reply()
    for token in (USER, ADMIN):
        with ends("UNAUTHENTICATED", "token file"):
            Stream(channel, metadata=bearer(token)).works()
    eventually(lambda: stock.health(channel) == stock.NOT_SERVING)
    assert stock.http_status(server.metrics_address, "/healthz") == 200
    eventually(lambda: any("refusing every client: --token_file" in line for line in server.log))

    if tokens.is_dir():
        tokens.rmdir()
    replace(tokens, f"manage {ADMIN}")
    eventually(lambda: stock.health(channel) == SERVING)
    Stream(channel, metadata=bearer(ADMIN)).works()


class Identity:
    """A self-signed certificate for 127.0.0.1, which is also its own authority."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.cert, self.key = folder / "tls.crt", folder / "tls.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = ["-subj", f"/CN={folder.name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-out", self.cert, "-keyout", self.key]
        subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)

    def trusted(self, by: "Identity | None" = None) -> grpc.ChannelCredentials:
        own = [by.key.read_bytes(), by.cert.read_bytes()] if by else []
        return grpc.ssl_channel_credentials(self.cert.read_bytes(), *own)


@pytest.fixture
def identities(tmp_path) -> list[Identity]:
    return [Identity(tmp_path / name) for name in ("first", "second", "third")]


def test_tls_serves_only_tls_and_probes_still_work(start_server, connect, identities):
    own = identities[0]
    server = start_server(tls_cert=own.cert, tls_key=own.key)
    channel = connect(server, own.trusted())
    stock.upload_ones(channel)
    stream = Stream(channel).works()
    assert stock.health(channel) == SERVING
    with ends("UNAVAILABLE"):
        stock.health(connect(server))
    for probe in ("/healthz", "/readyz"):
        assert stock.http_status(server.metrics_address, probe) == 200
    assert server.stop() == 0
    with ends("UNAVAILABLE", "not run"):
        stream.reply()


def test_mutual_tls_admits_only_the_authoritys_clients(start_server, connect, identities, tokens):
    own, friend, stranger = identities
    server = start_server(
        tls_cert=own.cert, tls_key=own.key, tls_client_ca=friend.cert, token_file=tokens
    )
    tls = ballast.Tls(own.cert, friend.cert, friend.key)
    with ballast.Client(server.address, tls=tls, token=USER) as client:
        assert client.weights() == []
    with ballast.Client(server.address, tls=tls) as client, fails("UNAUTHENTICATED"):
        client.weights()
    for other in (stranger, None):
        with ends("UNAVAILABLE"):
            stock.health(connect(server, own.trusted(by=other)))


@pytest.mark.parametrize("fault", ["no bytes", "no file", "a typo", None])
def test_removed_authority_loses_its_connections(start_server, connect, identities, fault):
    own, old, new = identities
    authorities = own.cert.with_name("ca.crt")
    replace(authorities, old.cert.read_text())
    server = start_server(
        tls_cert=own.cert, tls_key=own.key, tls_client_ca=authorities, reload_interval="100ms"
    )
    channel = connect(server, own.trusted(by=old))
    stock.upload_ones(channel)
    stream = Stream(channel).works()

    def is_let_in(through: grpc.Channel) -> bool:
        return outcome(through, "/ballast.v1.ServerService/GetServerInfo", []) == "OK"

    if fault:
        FAULTS[fault](authorities)
        eventually(lambda: stock.http_status(server.metrics_address, "/readyz") == 503)
        assert not is_let_in(channel) and not is_let_in(connect(server, own.trusted(by=old)))
    replace(authorities, new.cert.read_text())
    with ends("UNAVAILABLE", "authorities have changed"):
        stream.reply()
    eventually(lambda: is_let_in(connect(server, own.trusted(by=new))))
    eventually(lambda: not is_let_in(channel))
    assert not is_let_in(connect(server, own.trusted(by=old)))


def test_new_certificate_is_served_and_old_connections_go_on(
    start_server, connect, identities, tmp_path
):
    old, new, _ = identities
    data = tmp_path / "..data"  # As Kubernetes swaps a secret's files.
    data.symlink_to(old.cert.parent)
    server = start_server(tls_cert=data / "tls.crt", tls_key=data / "tls.key", reload_interval=1)
    channel = connect(server, old.trusted())
    stock.upload_ones(channel)
    stream = Stream(channel).works()
    (tmp_path / "next").symlink_to(new.cert.parent)
    (tmp_path / "next").replace(data)
    check = "/grpc.health.v1.Health/Check"
    eventually(lambda: outcome(connect(server, new.trusted()), check, []) == "OK")
    stream.works()


def test_bad_tls_files_are_a_failed_start(ballastd, identities, tokens):
    own, other, _ = identities
    cert, key = f"--tls_cert={own.cert}", f"--tls_key={own.key}"
    assert "both" in refusal(ballastd, cert)
    assert "both" in refusal(ballastd, f"--tls_client_ca={own.cert}")
    assert "not the key of" in refusal(ballastd, cert, f"--tls_key={other.key}")
    assert "No such file" in refusal(ballastd, f"--tls_cert={own.cert}.absent", key)
    assert "--tls_client_ca" in refusal(ballastd, cert, key, f"--tls_client_ca={tokens}")


def test_listening_beyond_loopback_unprotected_warns(start_server, identities, tokens):
    def warnings(**flags) -> str:
        server = start_server(weights_root="", **flags)
        server.stop()
        return "".join(line for line in server.log if "WARNING" in line)

    tls = {"tls_cert": identities[0].cert, "tls_key": identities[0].key}
    assert warnings() == warnings(listen=":0", token_file=tokens, **tls) == ""
    assert "neither TLS nor tokens" in warnings(listen="0.0.0.0:0")
    assert "in the clear" in warnings(listen="0.0.0.0:0", token_file=tokens)
