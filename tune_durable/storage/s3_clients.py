"""Raw S3 requests, made with the settings and credentials of the user's filesystem."""

import os
from typing import Any, Protocol
from urllib.parse import quote

from tune_durable.storage.filesystems import CONNECT_TIMEOUT, SILENCE_TIMEOUT

# The retry budget is ours, and the pool must fit several parallel transfers.
_CLIENT_SETTINGS = {
    "retries": {"total_max_attempts": 1},
    "max_pool_connections": 64,
    "connect_timeout": CONNECT_TIMEOUT,
    "read_timeout": SILENCE_TIMEOUT,
}


class S3Client(Protocol):
    def call(self, operation: str, **arguments: Any) -> Any: ...

    def read(self, bucket: str, key: str, start: int = 0, end: int | None = None) -> bytes: ...


def can_derive_client(options: dict[str, Any]) -> bool:
    """Whether botocore is sure to reach the same store, as the same user, as pyarrow does."""
    endpoint_in_environment = any(name.startswith("AWS_ENDPOINT_URL") for name in os.environ)
    unsure_of_endpoint = endpoint_in_environment and not options["endpoint_override"]
    return not options["role_arn"] and not unsure_of_endpoint


class BotocoreClient:
    """Derived from the options of a pyarrow `S3FileSystem`."""

    def __init__(self, options: dict[str, Any]) -> None:
        # Imported late: workers that only upload never pay for it.
        import botocore.config
        import botocore.session

        endpoint = options["endpoint_override"] or None
        if endpoint and "://" not in endpoint:
            endpoint = f"{options['scheme']}://{endpoint}"
        settings: dict[str, Any] = dict(_CLIENT_SETTINGS)
        # Hashing each part for its signature slows a large upload; its checksum still guards it.
        settings["s3"] = {"payload_signing_enabled": False}
        if endpoint:
            style = "virtual" if options.get("force_virtual_addressing") else "path"
            settings["s3"]["addressing_style"] = style
        if options["anonymous"]:
            settings["signature_version"] = botocore.UNSIGNED
        if (proxy := options.get("proxy_options") or {}).get("host"):
            user = f"{quote(proxy['username'], '')}:{quote(proxy['password'], '')}@"
            address = f"{user if proxy['username'] else ''}{proxy['host']}:{proxy['port']}"
            settings["proxies"] = dict.fromkeys(("http", "https"), f"{proxy['scheme']}://{address}")
        self._client = botocore.session.get_session().create_client(
            "s3",
            endpoint_url=endpoint,
            region_name=options["region"] or None,
            aws_access_key_id=options["access_key"] or None,
            aws_secret_access_key=options["secret_key"] or None,
            aws_session_token=options["session_token"] or None,
            verify=options.get("tls_ca_file_path") or None,
            config=botocore.config.Config(**settings),
        )

    def call(self, operation: str, **arguments: Any) -> Any:
        return getattr(self._client, operation)(**arguments)

    def read(self, bucket: str, key: str, start: int = 0, end: int | None = None) -> bytes:
        part = {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        try:
            return bytes(self.call("get_object", Bucket=bucket, Key=key, **part)["Body"].read())
        except self._client.exceptions.NoSuchKey:
            raise FileNotFoundError(key) from None


class S3fsClient:
    """A private instance of the user's s3fs, without its shared caches."""

    def __init__(self, given: Any) -> None:
        options = {**given.storage_options, "skip_instance_cache": True}
        options["use_listings_cache"] = False
        options["config_kwargs"] = {
            **_CLIENT_SETTINGS,
            **(options.get("config_kwargs") or {}),
            "retries": {"total_max_attempts": 1},
        }
        self._filesystem = type(given)(*given.storage_args, **options)
        self._filesystem.retries = 1

    def call(self, operation: str, **arguments: Any) -> Any:
        return self._filesystem.call_s3(operation, **self._filesystem.req_kw, **arguments)

    def read(self, bucket: str, key: str, start: int = 0, end: int | None = None) -> bytes:
        from fsspec.asyn import sync

        part = {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        body = self.call("get_object", Bucket=bucket, Key=key, **part)["Body"]
        return bytes(sync(self._filesystem.loop, body.read))
