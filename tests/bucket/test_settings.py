"""Keys, addresses and certificates, and what the hub says of a bucket that it cannot use."""

import datetime
import subprocess
import urllib.parse
from unittest import mock

import botocore.auth
import pytest
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from bucket_lab import wait_for_bucket

import sparrowrl
from cluster import wait_for
from s3_proxy import Request, Response, error
from s3_store import BUCKET, KEY_ID, KIND, SECRET, client_of
from sync_lab import wait_for_follower

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


def query_of(url):
    return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))


def assert_signed_as_botocore_would(request, credentials, region="us-east-1"):
    ours = query_of(request.target)
    unsigned = {name: value for name, value in ours.items() if not name.startswith("X-Amz")}
    names = set(ours["X-Amz-SignedHeaders"].split(";")) - {"host"}
    path = urllib.parse.quote(urllib.parse.unquote(request.path), safe="/~")
    theirs = AWSRequest(
        request.method,
        f"http://{request.headers['host']}{path}",
        {name: request.headers[name] for name in names},
        params=unsigned,
    )
    moment = datetime.datetime.strptime(ours["X-Amz-Date"], "%Y%m%dT%H%M%S%z")
    with mock.patch("botocore.auth.get_current_datetime", return_value=moment):
        botocore.auth.S3SigV4QueryAuth(credentials, "s3", region, 3600).add_auth(theirs)
    assert (request.path, ours) == (path, query_of(theirs.url))


def test_every_request_and_link_is_signed_as_botocore_signs_it(lab, small):
    lab.prefix += "/a b+c&d=é~%20?#"
    lab.store.put(f"{lab.prefix}/parts/{'4' * 16}.0", b"abandoned")
    hub = lab.hub(steps=small[:1])
    lab.assert_reaches(lab.follow("a", hub.actor_url), 0, small[0])
    wait_for(lambda: len(lab.parts()) == 1, "the sweep")
    hub.stop()
    assert {r.method for r in lab.front.requests} == {"GET", "PUT", "DELETE"}
    assert any("list-type" in r.target for r in lab.front.requests)
    assert any(r.reads_part for r in lab.front.requests)
    for request in lab.front.requests:
        assert_signed_as_botocore_would(request, Credentials(KEY_ID, SECRET))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(lab, encoding):
    token = "session-token/+=" * 200
    home = lab.folder / ".aws"
    home.mkdir()
    (home / "credentials").write_text(
        "[spot]\r\n; a comment\r\nAWS_ACCESS_KEY_ID = id \r\n"
        "#aws_secret_access_key=old\r\naws_secret_access_key=a=b\r\n"
        f"aws_session_token = {token}\r\n\r\n[default]\r\naws_access_key_id = other\r\n",
        encoding,
    )
    (home / "config").write_text(
        f"[profile spot]\nregion = eu-west-1\nendpoint_url = {lab.front.endpoint}/", encoding
    )
    unset = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"])
    lab.front.rule = lambda r: Response(
        403, f"<Error><Code>AccessDenied</Code><Message>{r.path}{token}</Message></Error>".encode()
    )
    env = lab.environment(HOME=lab.folder, AWS_PROFILE="spot", **NO_KEYS, **unset)
    assert "403 AccessDenied" in lab.hub_failure(env=env)
    assert_signed_as_botocore_would(
        lab.front.requests[0], Credentials("id", "a=b", token), "eu-west-1"
    )


@pytest.mark.skipif(KIND != "minio", reason="only MinIO gives session tokens with no set-up")
def test_session_tokens_are_renewed_during_a_run(lab, small):
    file, tokens = lab.folder / "credentials", []

    def renew():
        keys = client_of(lab.store.endpoint, "sts").assume_role(
            RoleArn="arn:aws:iam::000000000000:role/any", RoleSessionName="hub"
        )["Credentials"]
        tokens.append(keys["SessionToken"])
        file.write_text(
            f"[default]\naws_access_key_id={keys['AccessKeyId']}\naws_secret_access_key={keys['SecretAccessKey']}\naws_session_token={tokens[-1]}\n"
        )

    renew()
    hub = lab.hub(env=lab.environment(AWS_SHARED_CREDENTIALS_FILE=file, **NO_KEYS), steps=small[:1])
    followers = lab.followers(hub)
    lab.assert_all_reach(followers, 0, small[0])
    lab.front.spoil(
        lambda r: query_of(r.target).get("X-Amz-Security-Token") == tokens[0],
        error(400, "ExpiredToken"),
    )
    assert "renew the session token" in wait_for_bucket(hub, state="failing")["why"]
    renew()
    wait_for_bucket(hub, state="up")
    hub.publish(small[1])
    lab.assert_all_reach(followers, 1, small[1])
    wait_for_follower(hub, "a", source="bucket")
    assert not [token for token in tokens if token in hub.log]

    def expires_at_first_part(request):
        if len(tokens) == 2 and request.reads_part:
            renew()
        is_current = query_of(request.target)["X-Amz-Security-Token"] == tokens[-1]
        return request.forward() if is_current else error(400, "ExpiredToken")

    hub.kill()
    lab.front.rule = expires_at_first_part
    lab.replace(hub)
    assert len(tokens) == 3


def test_certificates_are_verified_by_the_hub_and_by_followers(lab, small, monkeypatch):
    pem = lab.folder / "store.pem"
    line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=store"
    line += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*line.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    front = lab.new_front(certificate=pem)
    assert "certificate is not trusted" in lab.hub_failure(env=lab.environment(front))
    by_name = front.endpoint.replace("127.0.0.1", "localhost")
    assert "certificate is not trusted" in lab.hub_failure(
        env=lab.environment(AWS_ENDPOINT_URL=by_name, AWS_CA_BUNDLE=pem)
    )
    hub = lab.hub(env=lab.environment(front, AWS_CA_BUNDLE=pem), steps=small[:1])
    assert "in the clear" not in hub.log
    followers = [
        lab.follow("trusts", hub.actor_url, env={"AWS_CA_BUNDLE": pem}),
        lab.follow("doubts", hub.actor_url),
    ]
    lab.assert_all_reach(followers, 0, small[0])
    wait_for_follower(hub, "trusts", source="bucket")
    assert "not trusted" in wait_for_follower(hub, "doubts", source="hub")["bucket_failure"]
    for source, trusted in (("bucket", str(pem)), ("hub", "")):
        monkeypatch.setenv("AWS_CA_BUNDLE", trusted)
        with sparrowrl.Follower(hub.actor_url, name=f"library-{source}"):
            wait_for_follower(hub, f"library-{source}", source=source, staged=0)


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_a_store_that_ignores_a_condition_is_refused(lab, header):
    def without_condition(request):
        if header.lower() in request.headers:
            return Response(200, headers={"ETag": '"1"'})
        return Request.forward(request)

    lab.front.rule = without_condition
    assert f"does not honour conditional writes ({header})" in lab.hub_failure()
    assert not (lab.folder / "failed").exists()


@pytest.mark.parametrize(
    ("settings", "url", "message"),
    [
        (
            {"AWS_SECRET_ACCESS_KEY": "wrong"},
            None,
            "SignatureDoesNotMatch: check AWS_SECRET_ACCESS_KEY",
        ),
        ({"AWS_ACCESS_KEY_ID": "wrong"}, None, "InvalidAccessKeyId: check AWS_ACCESS_KEY_ID"),
        (NO_KEYS, None, "there are no keys for the bucket"),
        ({"AWS_SECRET_ACCESS_KEY": None}, None, "set both AWS_ACCESS_KEY_ID and"),
        ({"AWS_ENDPOINT_URL": "localhost:9000"}, None, "AWS_ENDPOINT_URL is https://HOST"),
        ({"AWS_ENDPOINT_URL": "http://localhost/runs"}, None, "with no bucket or path"),
        ({"AWS_REGION": "us east"}, None, "is not a region"),
        pytest.param(
            {},
            "s3://absent/run",
            "NoSuchBucket: create the bucket",
            marks=pytest.mark.skipif(KIND != "minio", reason="SeaweedFS creates the bucket"),
        ),
        ({}, "https://localhost/runs", "a bucket is given as s3://BUCKET/PREFIX"),
        ({}, f"s3://{BUCKET}/a/../b", "no level that is empty"),
        ({}, f"s3://{BUCKET}/a//b", "no level that is empty"),
        ({}, f"s3://{BUCKET}/{'a' * 513}", "over the limit of 512 bytes"),
    ],
)
def test_a_mistake_is_named_at_the_start(lab, settings, url, message):
    assert message in lab.hub_failure(env=lab.environment(**settings), url=url)
    assert not (lab.folder / "failed").exists()


@pytest.mark.parametrize("secret", ['"quoted"', "plain # the old one"])
def test_a_key_with_quotes_or_a_comment_names_its_file(lab, secret):
    path = lab.folder / "credentials"
    path.write_text(f"[default]\naws_access_key_id = id\naws_secret_access_key = {secret}\n")
    message = lab.hub_failure(env=lab.environment(AWS_SHARED_CREDENTIALS_FILE=path, **NO_KEYS))
    assert f"AWS_SECRET_ACCESS_KEY under [default] in {path} with no quotes or comment" in message


def test_a_bucket_in_another_region_names_it(lab):
    lab.front.rule = lambda _: Response(301, headers={"x-amz-bucket-region": "ap-south-1"})
    assert "set AWS_REGION=ap-south-1" in lab.hub_failure()
