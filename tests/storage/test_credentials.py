"""Signing in with static files. No client is made without keys, so none asks a metadata address."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from obstore.exceptions import GenericError

from tests import needs
from tests.bucket_server import SECRET
from tile_assets import TileAssetsError
from tile_assets._src.storage import client
from tile_assets._src.storage.credentials import sign_in
from tile_assets._src.storage.uri import resolve_uri

pytestmark = pytest.mark.slow

KEYS = f"aws_access_key_id = of-the-profile\naws_secret_access_key = {SECRET}\n"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """The SDKs are Python, so they cannot pass this."""
    resolve = socket.getaddrinfo

    def checked(host, *rest, **named):
        if host != "127.0.0.1":
            pytest.fail(f"a test tried to reach {host}")
        return resolve(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", checked)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def aws_config(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.mark.parametrize("profile", ["default", "profile work"])
def test_a_profile_gives_its_keys_and_its_endpoint_unless_variables_give_keys(
    bucket, bucket_server, aws_config, monkeypatch, profile
):
    aws_config.write_text(f"[{profile}]\n{KEYS}endpoint_url = {bucket_server.url}\n")
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", "work")
    path = resolve_uri(bucket) / "file"
    bucket_server.behave(count_keys=True)
    path.write_text("text")
    with monkeypatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
            patch.delenv(name)
        given = sign_in("s3")  # Checked before a client is made.
        assert given["credential_provider"]()["access_key_id"] == "of-the-profile"
        assert given["endpoint"] == bucket_server.url
        assert path.read_text() == "text"
    requests = bucket_server.behave()
    assert (requests["testing"], requests["of-the-profile"]) == (1, 1)


def test_a_profile_that_only_names_a_region_leaves_the_machines_role_to_obstore(aws_config):
    aws_config.write_text(f"[default]\nregion = eu-west-1\n[profile other]\n{KEYS}")
    assert sign_in("s3") == {}


def test_without_boto3_a_profile_is_refused_with_the_command_that_exports_it(
    aws_config, monkeypatch
):
    aws_config.write_text(f"[default]\n{KEYS}")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(TileAssetsError, match=r"profile default.*aws configure export-credentials"):
        sign_in("s3")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            "[default]\nsso_start_url = http://127.0.0.1\nsso_region = us-east-1\n"
            "sso_account_id = 1\nsso_role_name = reader\n",
            "aws sso login --profile default",
        ),
        (KEYS, "cannot be parsed"),
    ],
)
def test_a_sign_in_that_does_not_work_says_what_to_do(aws_config, text, advice):
    aws_config.write_text(text)
    with pytest.raises(TileAssetsError, match=advice) as refusal:
        sign_in("s3")
    assert "of-the-profile" not in str(refusal.value)


class Google(BaseHTTPRequestHandler):
    """Gives a token, and has one object, which holds the header that it was asked with."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(json.dumps({"access_token": "granted", "expires_in": 3600}))

    def do_GET(self):
        self.answer(self.headers["Authorization"])

    def answer(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Last-Modified", self.date_time_string())
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def gcloud_file(tmp_path, monkeypatch):
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "tests")
    return tmp_path / "application_default_credentials.json"


def test_the_file_that_gcloud_wrote_is_used(gcloud_file, monkeypatch):
    needs.extra("google.auth")
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with HTTPServer(("127.0.0.1", 0), Google) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        account = {"client_email": "a@example.org", "private_key_id": "1", "token_uri": url}
        account |= {"type": "service_account", "private_key": key.decode(), "project_id": "tests"}
        gcloud_file.write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_BASE_URL", url)
        monkeypatch.setenv("GOOGLE_PROXY_URL", url)  # So that no request can go elsewhere.
        monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
        try:
            assert sign_in("gs")["credential_provider"]()["token"] == "granted"
            assert resolve_uri("gs://bucket/file").read_text() == "Bearer granted"
        finally:
            server.shutdown()


def test_a_damaged_gcloud_file_is_named(gcloud_file):
    needs.extra("google.auth")
    gcloud_file.write_text("{}")
    with pytest.raises(TileAssetsError, match=r"credentials\.json.*application-default login"):
        sign_in("gs")


def test_without_googles_sdk_obstore_gets_the_file(gcloud_file, monkeypatch):
    gcloud_file.write_text("{}")
    monkeypatch.setitem(sys.modules, "google.auth", None)
    assert sign_in("gs") == {"application_credentials": str(gcloud_file)}


@pytest.mark.parametrize(
    ("scheme", "path", "advice"),
    [
        ("s3", "latest/api/token", "aws configure export-credentials"),
        ("gs", "computeMetadata/v1/instance", "gcloud auth application-default login"),
        ("az", "metadata/identity/oauth2/token", "az login"),
    ],
)
def test_a_metadata_service_that_does_not_answer_means_no_credentials(bucket, scheme, path, advice):
    with (
        pytest.raises(TileAssetsError, match=f"no usable credentials.*{advice}"),
        client.requesting(f"{scheme}://in-memory", ""),
    ):
        raise GenericError(f"Error performing GET http://host/{path} in 5s - HTTP error")


def test_the_same_failure_after_a_success_is_an_outage_that_is_retried(bucket):
    (resolve_uri(bucket) / "file").write_text("")
    with pytest.raises(OSError, match="tried again"), client.requesting(bucket, ""):
        raise GenericError("Error performing PUT http://host/latest/api/token in 5s - HTTP error")


def test_a_sign_in_that_expires_after_a_success_gets_the_advice(bucket):
    (resolve_uri(bucket) / "file").write_text("")
    with (
        pytest.raises(TileAssetsError, match="no usable credentials"),
        client.requesting(bucket, ""),
    ):
        raise GenericError("credential error: the SSO session has expired")
