"""Errors in the shapes that the clouds' clients give them. `tests/stores` provokes real ones."""

import errno

import pyarrow
import pytest
from aiohttp.http_exceptions import ContentLengthError
from botocore.exceptions import ClientError, TokenRetrievalError

from tune_durable.storage.faults import Fault, classify


def error(name, text="", cause=None, **members):
    made = type(name, (Exception,), members)(text)
    made.__cause__ = cause
    return made


def gcsfs(code, text):
    return error("HttpError", f"{text}, {code}", code=code)


def adlfs(status, code, detail=""):
    return error("HttpResponseError", f"Failed.\nErrorCode:{code}\n{detail}", status_code=status)


def arrow_azure(answer, name="exp/file"):
    return OSError(f"GetProperties failed for 'http://127.0.0.1/a/{name}'. Azure Error: {answer}")


def arrow_gcs(code, text, kind=OSError):
    return kind(f"google::cloud::Status({code}: Permanent error, with a last message of {text})")


def botocore(code, status, operation="PutObject"):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return ClientError(response, operation)


CASES = {
    Fault.PASSING: [
        gcsfs(503, "Backend Error"),
        gcsfs(429, "Quota exceeded for the object bucket/access_denied/file"),
        error("ChecksumError"),
        error("ClientPayloadError", "Not completed", ContentLengthError("Not enough data")),
        error("TransportError", "the token server is away"),
        adlfs(503, "ServerBusy"),
        adlfs(412, "ConditionNotMet"),
        error("RuntimeError", "Failed to upload block", adlfs(500, "OperationTimedOut")),
        error("RuntimeError", "Failed to upload block", error("ServiceResponseError")),
        arrow_azure("[] 502 Bad Gateway"),
        arrow_azure("[] Error while sending request", name="my AccessDenied study/file"),
        arrow_gcs("RESOURCE_EXHAUSTED", "Quota exceeded", pyarrow.ArrowCapacityError),
        arrow_gcs("UNKNOWN", "a strange reply", pyarrow.ArrowException),
        botocore("BadDigest", 400),
        botocore("RequestTimeTooSkewed", 403),
    ],
    Fault.EXPIRED: [
        gcsfs(401, "Invalid Credentials"),
        error("NonRetryableError", "Got error while refreshing", error("RefreshError")),
        adlfs(401, "InvalidAuthenticationInfo"),
        adlfs(403, "AuthenticationFailed", "Signature not valid in the specified time frame"),
        arrow_azure("[InvalidAuthenticationInfo] 401 Unauthorized"),
        arrow_gcs("UNAUTHENTICATED", "Invalid Credentials"),
        botocore("400", 400, "HeadObject"),
        OSError("AWS Error UNKNOWN (HTTP status 400) during HeadObject operation: No response"),
        TokenRetrievalError(provider="sso", error_msg="refresh failed"),
    ],
    Fault.DENIED: [
        OSError("Forbidden: b/bucket/o/throttle_sweep\nsomeone lacks storage.objects.get"),
        gcsfs(401, "Anonymous caller does not have storage.objects.list access"),
        adlfs(403, "AuthorizationPermissionMismatch"),
        adlfs(401, "NoAuthenticationInformation"),
        error("ClientAuthenticationError", "DefaultAzureCredential failed to retrieve a token"),
        arrow_azure("[AuthorizationPermissionMismatch] 403 Forbidden"),
        arrow_gcs("PERMISSION_DENIED", "someone lacks storage.objects.create"),
        botocore("407", 407),
    ],
    Fault.FORBIDDEN: [PermissionError(errno.EACCES, "Access denied", "file")],
    Fault.NO_BUCKET: [
        FileNotFoundError(errno.ENOENT, "No such container", "container"),
        adlfs(404, "ContainerNotFound"),
        arrow_gcs("NOT_FOUND", "The specified bucket does not exist.", FileNotFoundError),
    ],
    Fault.PERMANENT: [
        ValueError("Bad Request: b/bucket/o/file\nThe name is invalid"),
        adlfs(400, "InvalidResourceName"),
        arrow_azure("[OutOfRangeInput] 400 Bad Request"),
        arrow_gcs("INVALID_ARGUMENT", "Bucket is requester pays", pyarrow.ArrowInvalid),
        botocore("NotImplemented", 501, "DeleteObjects"),
        botocore("VendorsOwnCode", 501),
        FileNotFoundError(errno.ENOENT, "No such file or directory", "NoSuchBucket"),
    ],
}


@pytest.mark.parametrize("fault", CASES)
def test_each_clients_error_is_classed_by_what_its_store_answered(fault):
    assert [each for each in CASES[fault] if classify(each) is not fault] == []
