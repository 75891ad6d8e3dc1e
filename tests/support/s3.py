"""S3 servers on loopback, and the ways in which users name a bucket on one."""

import functools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

ACCESS_KEY = "AKIATESTACCESSKEY0001"
SECRET_KEY = "s3cretKeyThatMustNeverBeStored0001"
REGION = "us-east-1"
TOOLS = Path(__file__).parents[2] / ".tools"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, env=None):
    """Runs a server until the block ends; enters once its port accepts connections."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, env={**os.environ, **(env or {})}, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + 90
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()}")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()
            process.wait()


@dataclass(frozen=True)
class Server:
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @functools.cache  # noqa: B019 (a server lives as long as the tests)
    def client(self):
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
        )

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        self.client().create_bucket(Bucket=name)
        return Bucket(self, name)

    def pyarrow(self, secret_key=SECRET_KEY):
        import pyarrow.fs

        return pyarrow.fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=secret_key,
            endpoint_override=self.endpoint,
            region=REGION,
        )

    def s3fs(self, secret_key=SECRET_KEY):
        import pyarrow.fs
        import s3fs

        wrapped = s3fs.S3FileSystem(
            key=ACCESS_KEY,
            secret=secret_key,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": REGION},
            skip_instance_cache=True,
        )
        return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(wrapped))

    def environment(self):
        """The usual AWS variables, for a process that is given a bare `s3://` URI."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": REGION,
        }


@dataclass(frozen=True)
class Bucket:
    server: Server
    name: str

    def uri(self, path=""):
        """With the credentials and the endpoint in it."""
        query = f"endpoint_override=127.0.0.1:{self.server.port}&scheme=http&region={REGION}"
        return f"s3://{ACCESS_KEY}:{SECRET_KEY}@{self.name}/{quote(path)}?{query}"

    def contents(self, prefix=""):
        """Every object under `prefix`, by the rest of its key."""
        client = self.server.client()
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        return {
            key[len(prefix) :]: client.get_object(Bucket=self.name, Key=key)["Body"].read()
            for key in keys
        }


@contextmanager
def moto_server():
    port = free_port()
    with serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port):
        yield Server(port)


@contextmanager
def minio_server():
    program = shutil.which("minio", path=f"{TOOLS / 'minio/bin'}{os.pathsep}{os.environ['PATH']}")
    if not program:
        raise RuntimeError("MinIO is missing. Install it with `make minio`.")
    port = free_port()
    env = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with tempfile.TemporaryDirectory(prefix="minio-") as data:
        command = [program, "server", data, "--address", f"127.0.0.1:{port}", "--quiet"]
        with serving(command, port, env):
            server = Server(port)
            server.client().list_buckets()  # Retries until MinIO has finished starting.
            yield server
