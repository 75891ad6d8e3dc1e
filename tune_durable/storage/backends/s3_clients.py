"""Raw S3 requests, made with the settings and credentials of the user's filesystem."""

import configparser
import contextlib
import functools
import io
import logging
import os
import ssl
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any
from urllib.parse import quote

from tune_durable.storage.backends.s3_small_files import Route
from tune_durable.storage.copies import Content, in_base64
from tune_durable.storage.faults import Fault, classify
from tune_durable.storage.filesystems import CONNECT_TIMEOUT, SILENCE_TIMEOUT
from tune_durable.storage.streams import BULK_SILENCE, PIECE_BYTES

logger = logging.getLogger(__name__)

#: A store that refuses a larger one unasked may break off the connection, and so hide its reason.
SMALL_BODY_BYTES = 1 << 20
_LONGEST_SILENCE = 8 * BULK_SILENCE
# Those of pyarrow's `default_metadata` that it acts on, and botocore's names for them.
_METADATA = {
    "ACL": "ACL",
    "Cache-Control": "CacheControl",
    "Content-Type": "ContentType",
    "Content-Language": "ContentLanguage",
    "Expires": "Expires",
}
_CREATE_OBJECTS = ("put_object", "create_multipart_upload", "copy_object")


def reply_to(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3's code, through s3fs's translation too. 0 if nothing came back."""
    for each in error, error.__cause__:
        if isinstance(response := getattr(each, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
    return 0, ""


def timed_out(error: BaseException) -> bool:
    text = f"{type(error).__name__} {error}".lower()
    return not reply_to(error)[0] and ("timeout" in text or "timed out" in text)


def is_not_offered(error: BaseException) -> bool:
    """Whether the store refuses the form of a request. Some faults that pass are a 400 too."""
    status = reply_to(error)[0]
    passes = status != 501 and classify(error) in (Fault.PASSING, Fault.EXPIRED)
    return status in (400, 405, 501) and not passes


@functools.cache
def note_pyarrow_alone(reason: str) -> None:
    logger.warning(
        "All S3 requests go through your pyarrow filesystem, since %s. That is safe, but slower: "
        "a failed upload starts its file again, and unchanged bytes are sent again. An s3fs "
        "filesystem has neither limit.",
        reason,
    )


def can_derive_client(options: dict[str, Any]) -> bool:
    """Whether botocore is sure to reach the same store, as the same user, as pyarrow does."""
    if options["role_arn"]:
        note_pyarrow_alone("it assumes a role")
    elif not options["endpoint_override"] and _endpoint_is_configured():
        note_pyarrow_alone("it has no endpoint_override, while your AWS settings name an endpoint")
    else:
        return True
    return False


def _endpoint_is_configured() -> bool:
    """Whether pyarrow heeds such a setting depends on the AWS library that it was built with."""
    config, profile = configparser.RawConfigParser(), os.environ.get("AWS_PROFILE", "default")
    with contextlib.suppress(configparser.Error, UnicodeError):  # Then botocore names the fault.
        config.read(os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")))
    return any(name.startswith("AWS_ENDPOINT_URL") for name in os.environ) or any(
        config.has_option(section, option)
        for section in (profile, f"profile {profile}")
        for option in ("endpoint_url", "services")
    )


class S3Client(ABC):
    """Leaves retries to its caller. Holds one real client for each length of silence it allows."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: dict[float | None, Any] = {}
        self._bulk_silence = BULK_SILENCE
        self._wants_md5 = False
        self._operations_with_crc: set[str] = set()

    def call(self, operation: str, bulk: bool = False, **arguments: Any) -> Any:
        """A `bulk` request may be silent for long; for twice as long after each that timed out."""
        if not bulk:
            return self._call(self._client(None), operation, arguments)
        silence, started = self._bulk_silence, time.monotonic()
        try:
            reply = self._call(self._client(silence), operation, arguments)
        except Exception as error:
            if timed_out(error):
                self._bulk_silence = min(2 * silence, _LONGEST_SILENCE)
            raise
        if "Body" in arguments and time.monotonic() - started < BULK_SILENCE / 4:
            self._bulk_silence = BULK_SILENCE
        return reply

    def send(self, operation: str, data: bytes, bulk: bool, **arguments: Any) -> Any:
        """With a checksum in a plain header: many look-alikes reject botocore's own trailers."""

        def attempt(**checksum: str) -> Any:
            return self.call(operation, bulk, Body=data, **checksum, **arguments)

        content, refusal = Content.of(data), None
        if not self._wants_md5:
            try:
                reply = attempt(ChecksumCRC32=in_base64(content.crc32()))
            except Exception as error:
                # A look-alike may also leave the header out of the signature that it expects.
                may_be_the_crc = is_not_offered(error) or reply_to(error)[0] == 403
                if not may_be_the_crc or operation in self._operations_with_crc:
                    raise
                refusal = error
            else:
                self._operations_with_crc.add(operation)
                return reply
        try:  # Far more work, but every store knows it except S3 Express.
            reply = attempt(ContentMD5=in_base64(content.md5()))
        except Exception as error:
            if refusal and is_not_offered(error):  # Then the checksum was not the trouble.
                raise refusal from refusal.__cause__
            raise
        self._wants_md5 = True
        return reply

    def route(self, bucket: str) -> Route | None:
        """For another HTTP client. None where only this one knows the way."""
        return None

    @abstractmethod
    def pieces(self, body: Any) -> Generator[bytes, None, None]:
        """The body of a reply as it arrives. Closing this drops what is left of it."""

    @abstractmethod
    def _connect(self, silence: float | None) -> Any: ...

    @abstractmethod
    def _call(self, client: Any, operation: str, arguments: dict[str, Any]) -> Any: ...

    def _client(self, silence: float | None) -> Any:
        with self._lock:
            if silence not in self._clients:
                self._clients[silence] = self._connect(silence)
            return self._clients[silence]


def client_settings(silence: float | None) -> dict[str, Any]:
    import botocore.config

    settings = {
        "retries": {"total_max_attempts": 1},
        "max_pool_connections": 64,
        # urllib3 sends a body under the timeout for connecting.
        "connect_timeout": silence or CONNECT_TIMEOUT,
        "read_timeout": silence or SILENCE_TIMEOUT,
    }
    for name in "request_checksum_calculation", "response_checksum_validation":
        if name in botocore.config.Config.OPTION_DEFAULTS:  # From botocore 1.36 on.
            settings[name] = "when_required"
    return settings


def send_small_bodies_at_once(client: Any) -> None:
    """botocore first asks the store whether it wants a body, which takes a round trip."""

    def drop_question(request: Any, **_: Any) -> None:
        if int(request.headers.get("Content-Length", 0)) <= SMALL_BODY_BYTES:
            request.headers.pop("Expect", None)

    client.meta.events.register("before-send.s3", drop_question, unique_id=__name__)


class BotocoreClient(S3Client):
    """Derived from the options of a pyarrow `S3FileSystem`, and from nothing that it ignores."""

    def __init__(self, options: dict[str, Any]) -> None:
        # Imported late: workers that store nothing never pay for it.
        import botocore.session

        super().__init__()
        self._options = options
        metadata = {k.decode(): v.decode() for k, v in (options["default_metadata"] or {}).items()}
        self._metadata = {new: metadata[old] for old, new in _METADATA.items() if old in metadata}
        self._session = botocore.session.Session()
        if self._session.profile not in (None, *self._session.available_profiles):
            # pyarrow passes over a profile that does not exist, where botocore would fail.
            self._session = botocore.session.Session({"profile": (None, None, None, None)})
        self._session.register_component("data_loader", _shared_loader())

    def route(self, bucket: str) -> Route | None:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import ReadOnlyCredentials

        options, client = self._options, self._client(None)
        example = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
        base, signer = example.partition("?")[0].removesuffix("k"), None
        if not options["anonymous"]:
            given = (
                options[name] or None for name in ("access_key", "secret_key", "session_token")
            )
            key = ReadOnlyCredentials(*given)
            key = (
                key if key.access_key else self._session.get_credentials().get_frozen_credentials()
            )
            signer = S3SigV4Auth(key, "s3", client.meta.region_name)

        def sign(key: str) -> tuple[str, dict[str, str]]:
            request = AWSRequest("GET", base + quote(key, "/~"))
            if signer:
                signer.add_auth(request)
            return request.url, dict(request.headers.items())

        authorities = _authorities(options) if base.startswith("https") else None
        return Route(sign, _proxies(options).get("https"), authorities)

    def pieces(self, body: Any) -> Generator[bytes, None, None]:
        try:
            yield from body.iter_chunks(PIECE_BYTES)
        finally:
            body.close()

    def _call(self, client: Any, operation: str, arguments: dict[str, Any]) -> Any:
        defaults = self._metadata if operation in _CREATE_OBJECTS else {}
        if len(arguments.get("Body", b"")) > PIECE_BYTES:
            arguments = {**arguments, "Body": _Views(arguments["Body"])}
        return getattr(client, operation)(**defaults, **arguments)

    def _connect(self, silence: float | None) -> Any:
        import botocore.config

        options, settings = self._options, client_settings(silence)
        endpoint = options["endpoint_override"] or None
        if endpoint and "://" not in endpoint:
            endpoint = f"{options['scheme']}://{endpoint}"
        # Hashing each part for its signature slows a large upload; its checksum still guards it.
        settings["s3"] = {"payload_signing_enabled": False, "use_accelerate_endpoint": False}
        if endpoint:
            style = "virtual" if options.get("force_virtual_addressing") else "path"
            settings["s3"]["addressing_style"] = style
        if options["anonymous"]:
            settings["signature_version"] = botocore.UNSIGNED
        config = botocore.config.Config(
            proxies=_proxies(options), ignore_configured_endpoint_urls=True, **settings
        )
        region = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION")
        client = self._session.create_client(
            "s3",
            endpoint_url=endpoint,
            use_ssl=options["scheme"] != "http",
            region_name=options["region"] or region or None,
            aws_access_key_id=options["access_key"] or None,
            aws_secret_access_key=options["secret_key"] or None,
            aws_session_token=options["session_token"] or None,
            verify=_authorities(options),
            config=config,
        )
        send_small_bodies_at_once(client)
        return client


@functools.cache
def _shared_loader() -> Any:
    """Parsing botocore's description of S3 is most of what a new client costs."""
    import botocore.loaders

    return botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))


class _Views(io.BytesIO):
    """Hands a body to the socket without copying it, and in fewer pieces than were asked for."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._view = memoryview(data)

    def read(self, size: int | None = -1) -> Any:
        if size is None or size <= 0:
            return super().read(size)
        piece = self._view[self.tell() :][: max(size, 2 * PIECE_BYTES)]
        self.seek(len(piece), io.SEEK_CUR)
        return piece


def _proxies(options: dict[str, Any]) -> dict[str, str]:
    """Empty, rather than None, keeps botocore from reading HTTP_PROXY, which pyarrow ignores."""
    if not (proxy := options.get("proxy_options") or {}).get("host"):
        return {}
    user = f"{quote(proxy['username'], '')}:{quote(proxy['password'], '')}@"
    address = f"{user if proxy['username'] else ''}{proxy['host']}:{proxy['port']}"
    return dict.fromkeys(("http", "https"), f"{proxy['scheme']}://{address}")


def _authorities(options: dict[str, Any]) -> str | None:
    """On Linux pyarrow trusts what OpenSSL does, SSL_CERT_FILE included; botocore has its own."""
    if given := options.get("tls_ca_file_path"):
        return str(given)
    paths = ssl.get_default_verify_paths()
    if sys.platform != "linux":
        return None
    only_folder_is_set = "SSL_CERT_DIR" in os.environ and "SSL_CERT_FILE" not in os.environ
    return paths.capath if only_folder_is_set else paths.cafile or paths.capath
