"""How S3, Google and Azure word each refusal, after their manuals' tables of errors."""

import json

THROTTLED, BROKEN, UNAVAILABLE, GATEWAY = "throttled", "broken", "unavailable", "gateway"
EXPIRED, DENIED = "expired", "denied"
# A load balancer or a company's proxy answers in no store's format.
_BAD_GATEWAY = 502, {"Content-Type": "text/html"}, b"<html><body>Bad gateway</body></html>"


def s3(status, code, message):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, {"Content-Type": "application/xml"}, body.encode()


def azure(status, code, message, detail=""):
    detail = detail and f"<AuthenticationErrorDetail>{detail}</AuthenticationErrorDetail>"
    body = f'<?xml version="1.0" encoding="utf-8"?><Error><Code>{code}</Code>'
    body += f"<Message>{message}</Message>{detail}</Error>"
    return status, {"Content-Type": "application/xml", "x-ms-error-code": code}, body.encode()


def google(status, reason, message):
    errors = [{"domain": "global", "reason": reason, "message": message}]
    body = json.dumps({"error": {"code": status, "message": message, "errors": errors}})
    return status, {"Content-Type": "application/json"}, body.encode()


S3 = {
    THROTTLED: s3(503, "SlowDown", "Please reduce your request rate."),
    BROKEN: s3(500, "InternalError", "We encountered an internal error."),
    UNAVAILABLE: s3(503, "ServiceUnavailable", "Service is unable to handle request."),
    GATEWAY: _BAD_GATEWAY,
    EXPIRED: s3(400, "ExpiredToken", "The provided token has expired."),
    DENIED: s3(403, "AccessDenied", "Access Denied"),
}
GOOGLE = {
    THROTTLED: google(429, "rateLimitExceeded", "The object exceeded the rate limit."),
    BROKEN: google(500, "backendError", "We encountered an internal error."),
    UNAVAILABLE: google(503, "backendError", "Backend Error"),
    GATEWAY: _BAD_GATEWAY,
    EXPIRED: google(401, "authError", "Invalid Credentials"),
    DENIED: google(403, "forbidden", "someone does not have storage.objects.create access."),
}
AZURE = {
    THROTTLED: azure(503, "ServerBusy", "Operations per second is over the account limit."),
    BROKEN: azure(500, "InternalError", "The server encountered an internal error."),
    UNAVAILABLE: azure(500, "OperationTimedOut", "The operation could not be completed in time."),
    GATEWAY: _BAD_GATEWAY,
    EXPIRED: azure(
        401,
        "InvalidAuthenticationInfo",
        "Server failed to authenticate the request.",
        "Lifetime validation failed. The token is expired.",
    ),
    DENIED: azure(
        403,
        "AuthorizationPermissionMismatch",
        "This request is not authorized to perform this operation using this permission.",
    ),
}
