"""Keeps storage credentials out of messages and stored files."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_OPTION = re.compile(
    r"key|secret|token|passw|passphrase|credential|connection_string|auth(?!ority)|^sig"
    r"|external_id|^user(name)?$|^session$|headers|cookie",
    re.IGNORECASE,
)
_USER_INFO = re.compile(r"(?<=://)[^\s/:@]*:[^\s@]*@(?:[^\s/@]*@)*")
_SECRET_PARAMETER = re.compile(
    r"((?:sig|signature|credential|token|secret\w*|key|password)=)[^&;\s'\"]+", re.IGNORECASE
)
# Shorter values are test stand-ins such as "test", and masking those would garble messages.
_SHORTEST_MASKED = 8

# What gcsfs takes as `token` to say where its credentials come from.
_WAYS_TO_SIGN_IN = ("anon", "browser", "cache", "cloud", "google_default")

_known_secrets: set[str] = set()


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """A filesystem's options less those that may be credentials, which `redact` then knows."""
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if name == "token" and value in _WAYS_TO_SIGN_IN:
            kept[name] = value
        elif _SECRET_OPTION.search(str(name)):
            if isinstance(value, str) and len(value) >= _SHORTEST_MASKED:
                _known_secrets.add(value)
        elif isinstance(value, Mapping):
            kept[name] = without_secrets(value)
        elif isinstance(value, str):
            kept[name] = _SECRET_PARAMETER.sub(r"\1", without_user_info(value))
        else:
            kept[name] = value
    return kept


def without_user_info(uri: str) -> str:
    return _USER_INFO.sub("", uri)


def redact(text: str) -> str:
    text = _SECRET_PARAMETER.sub(r"\1***", _USER_INFO.sub("***@", text))
    for secret in tuple(_known_secrets):
        text = text.replace(secret, "***")
    return text


def holds_credentials(uri: str) -> bool:
    return bool(_USER_INFO.search(uri) or _SECRET_PARAMETER.search(uri))
