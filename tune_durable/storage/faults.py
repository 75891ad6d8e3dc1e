"""The one place that decides whether a storage error will pass."""

import enum
import errno
import re


class Fault(enum.Enum):
    """Each value is the next step that its error message offers."""

    PASSING = "Check the endpoint, the network and the store's health, then run again."
    EXPIRED = "Renew the credentials, then run again."
    DENIED = "Check the credentials and that they may read, write, list and delete there."
    FORBIDDEN = "Check the permissions, and that no other program holds the file open."
    NO_BUCKET = "The bucket does not exist: create it, or correct its name or the endpoint."
    FULL = "The disk or quota is full: free some space, then resume."
    PERMANENT = "Correct the path or the filesystem's settings, then run again."


_FULL = {errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)}
_FORBIDDEN = {errno.EACCES, errno.EPERM, errno.EROFS}
_PERMANENT = {errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP}
_BAD_NAME = {errno.EINVAL, errno.EILSEQ}

# Clients of object stores give their cause as text alone. The first match wins.
_BY_TEXT = [
    (re.compile(pattern, re.IGNORECASE), fault)
    for pattern, fault in [
        (r"NO_?SUCH_?BUCKET|(bucket|container) does not exist|ContainerNotFound", Fault.NO_BUCKET),
        (r"ExpiredToken|token has expired|TokenRefreshRequired|REQUEST_?EXPIRED", Fault.EXPIRED),
        (r"StorageFull|QuotaExceeded|quota exceeded|No space left|status 507", Fault.FULL),
        (
            r"ACCESS[_ ]?DENIED|INVALID_?ACCESS_?KEY|SIGNATURE_?DOES_?NOT_?MATCH|InvalidToken"
            r"|Unable to locate credentials|Authentication ?Failed|Authorization\w*Failure"
            r"|UNAUTHENTICATED|PERMISSION_DENIED|status 40[13]|\(40[13]\)",
            Fault.DENIED,
        ),
        (
            r"SLOW_?DOWN|THROTTL|SERVICE_?UNAVAILABLE|INTERNAL_?(ERROR|FAILURE)|NETWORK_CONNECTION"
            r"|REQUEST_?TIMEOUT|ConditionalRequestConflict|OperationAborted|ServerNotInitialized"
            r"|(status |\()(5\d\d|429|408)\b",
            Fault.PASSING,
        ),
        (
            r"InvalidBucketName|KeyTooLong|InvalidObjectName|EntityTooLarge|PermanentRedirect"
            r"|AuthorizationHeaderMalformed|InvalidArgument|InvalidRequest|NotImplemented"
            r"|status (301|400|405)",
            Fault.PERMANENT,
        ),
    ]
]
# An experiment may well be called "throttle_sweep", so quoted names must not decide.
_NAMES = re.compile(r"\b(?:key|bucket|path|file|object|blob|directory) '[^']*'|\w+://\S+", re.I)
_NETWORK_CLASS = re.compile(
    r"Connect|Timeout|HTTPClientError|Incomplete|ResponseStreaming|ClientPayload|Service(Req|Resp)"
)


def _classify_text(error: BaseException) -> Fault | None:
    text = _NAMES.sub("", f"{error} {error.__cause__ or ''}")
    # botocore words only the store's own code, and look-alikes invent theirs.
    for each in error, error.__cause__:
        if isinstance(response := getattr(each, "response", None), dict):
            text += f" status {response.get('ResponseMetadata', {}).get('HTTPStatusCode')}"
    return next((fault for pattern, fault in _BY_TEXT if pattern.search(text)), None)


def classify(error: BaseException) -> Fault:
    code = error.errno if isinstance(error, OSError) else None
    if code in _FULL:
        return Fault.FULL
    if code in _PERMANENT:
        return Fault.PERMANENT
    # An error of the operating system quotes a file name, which could match any pattern.
    is_local = bool(code and getattr(error, "filename", None))
    if is_local and code in _BAD_NAME:
        return Fault.PERMANENT
    by_text = None if is_local else _classify_text(error)
    if isinstance(error, FileNotFoundError):  # Its text is often just the name.
        return Fault.NO_BUCKET if by_text is Fault.NO_BUCKET else Fault.PERMANENT
    if by_text:
        return by_text
    if code in _FORBIDDEN:
        return Fault.FORBIDDEN
    if isinstance(error, PermissionError):
        return Fault.DENIED
    # An I/O error that we cannot place is waited out: giving up wrongly costs more than waiting.
    if isinstance(error, OSError) or any(
        _NETWORK_CLASS.search(kind.__name__) for kind in type(error).__mro__
    ):
        return Fault.PASSING
    return Fault.PERMANENT
