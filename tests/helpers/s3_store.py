"""A real S3 server as a process: MinIO or SeaweedFS, as $SPARROW_STORE says."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session
import zstandard

from cluster import free_port, wait_for
from command import ROOT

KIND = os.environ.get("SPARROW_STORE", "minio")
KEY_ID, SECRET = "sparrow-test-key", "sparrow/test+secret"
BUCKET = "runs"


def minio_line(folder, host, port):
    program = ROOT / "build/stores/minio/bin/minio"
    return [program, "server", "--quiet", "--address", f"{host}:{port}", folder / "data"]


def seaweedfs_line(folder, host, port):
    keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = [
        f"-{part}.port{kind}={free_port()}"
        for part in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    line = [ROOT / "build/stores/seaweedfs/bin/weed", "server", f"-dir={folder / 'data'}", *ports]
    line += ["-ip=127.0.0.1", "-master.telemetry=false", "-master.raftHashicorp", "-volume.max=100"]
    line += ["-master.volumeSizeLimitMB=1024", "-s3", f"-s3.config={folder / 's3.json'}"]
    line += [f"-s3.ip.bind={host}", f"-s3.port={port}", f"-s3.port.grpc={free_port()}"]
    return [*line, "-s3.port.iceberg=0"]


def client_of(endpoint, service="s3"):
    config = botocore.config.Config(
        retries={"total_max_attempts": 1}, proxies={}, request_checksum_calculation="when_required"
    )
    return botocore.session.Session().create_client(
        service,
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEY_ID,
        aws_secret_access_key=SECRET,
        config=config,
    )


def environment(endpoint, **more):
    """This process's variables, with no AWS setting or proxy but those given. None removes one."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
    }
    given = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    return {name: str(value) for name, value in (kept | given | more).items() if value is not None}


class Store(contextlib.AbstractContextManager):
    def __init__(self, folder, host="127.0.0.1"):
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            # This sends nothing, and fails unless there is a route to an address for documentation.
            assert probe.connect_ex(("192.0.2.1", 9)), "run this under tools/loopback-only"
        folder = Path(folder)
        (folder / "data").mkdir(parents=True)
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        line = {"minio": minio_line, "seaweedfs": seaweedfs_line}[KIND](folder, host, self.port)
        settings = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(line, stdout=log, stderr=log, env=settings, cwd=folder)
        self.client = client_of(self.endpoint)
        try:
            wait_for(lambda: self.process.poll() is not None or self.accepts_writes(), KIND)
            assert self.process.poll() is None, (folder / "log").read_text()
        except BaseException:
            self.__exit__()
            raise

    def accepts_writes(self):
        with contextlib.suppress(
            botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
        ):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            self.put("ready", bytes(100_000))
            return True
        return False

    def put(self, key, body):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=body)

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=key)

    def sizes(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        found = (each for page in pages for each in page.get("Contents", []))
        return {each["Key"].removeprefix(prefix): each["Size"] for each in found}

    def index(self, prefix):
        return json.loads(zstandard.decompress(self.get(f"{prefix}/run.json.zst")))

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
