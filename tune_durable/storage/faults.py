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
_NETWORK_CLASS = re.compile(
    r"Connect|Timeout|HTTPClientError|Incomplete|ResponseStreaming|ClientPayload|Service(Req|Resp)"
)


def classify(error: BaseException) -> Fault:
    code = error.errno if isinstance(error, OSError) else None
    if code in _FULL:
        return Fault.FULL
    if code in _PERMANENT:
        return Fault.PERMANENT
    # An error of the operating system quotes a file name, which could match any pattern.
    if not (code and getattr(error, "filename", None)):
        text = f"{error} {error.__cause__ or ''}"
        for pattern, fault in _BY_TEXT:
            if pattern.search(text):
                return fault
    if code in _FORBIDDEN:
        return Fault.FORBIDDEN
    if isinstance(error, PermissionError):
        return Fault.DENIED
    if isinstance(error, FileNotFoundError):
        return Fault.PERMANENT
    # An I/O error that we cannot place is waited out: giving up wrongly costs more than waiting.
    if isinstance(error, OSError) or any(
        _NETWORK_CLASS.search(kind.__name__) for kind in type(error).__mro__
    ):
        return Fault.PASSING
    return Fault.PERMANENT
