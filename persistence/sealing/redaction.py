"""Masks credentials in text and JSON."""

import re
from typing import Any

from persistence.errors import InvalidInput, LimitExceeded

MASK = "[redacted]"
_ERROR_LENGTH = 500
_DEEPEST = 100

_SECRET_NAME = (
    r"(?:password|passwd|passphrase|pwd|secret|token|credentials?|authorization|cookie|signature"
    r"|(?:api|access|account|private|secret)[_-]?key)"
)
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)

# Each pattern is anchored or bounded, so that the time stays linear. What group `keep` matches stays.
_PATTERNS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"(?P<keep>)-----BEGIN [A-Z ]{0,40}PRIVATE KEY[A-Z ]{0,10}-----.*?(?:-----END [A-Z ]{1,60}-----|\Z)",
        r"(?P<keep>://[^\s:/@]{0,256}:)(?!\d{1,5}/)\S{1,256}(?=@)",  # A password in a URL, not a port
        r"(?P<keep>(?i:\bbearer) {1,8})[\w.~+/=-]+",
        r"(?P<keep>hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/)[\w/-]+",
        r"(?P<keep>)(?<![\w-])(?:"
        r"eyJ[\w-]{5,}+\.[\w-]{2,}+\.[\w-]*"  # JWT
        r"|[MNO][\w-]{22,27}\.[\w-]{6}\.[\w-]{27,}"  # Discord
        r"|(?:xox[a-z]|xapp)-[\w-]{8,}"  # Slack
        r"|(?:sk-|[sr]k_live_|[sr]k_test_|gh[pousr]_|github_pat_|glpat-|hf_|AIza|ya29\.)[\w-]{16,}"
        r"|(?:AKIA|ASIA)[A-Z0-9]{16}"
        r"|gwk1:\w{1,16}:\w{8}:\w+"
        r")",
        r"(?P<keep>)(?<!\d)\d{5,16}(?::|%3[Aa])[\w-]{30,}",  # Telegram, also inside a URL
        rf"(?P<keep>(?i:{_SECRET_NAME})\\?[\"']? {{0,8}}[=:] {{0,8}}(?:(?i:bearer|basic|bot|token) {{1,8}})?+)"
        r"""(?:"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|\S+)""",
    )
]


def redact(value: Any) -> Any:
    """A copy of a text or a JSON value with its credentials masked. Masking it again changes nothing."""
    return _redact(value, _DEEPEST)


def error_text(error: str | BaseException) -> str:
    """What is stored of an error. It is masked before it is cut, since half a token may not be recognised."""
    if isinstance(error, BaseException):
        error = f"{type(error).__name__}: {_message(error)}".removesuffix(": ")
    elif not isinstance(error, str):
        raise InvalidInput(f"error must be a string or an exception, not {type(error).__name__}.")
    return _mask(error)[:_ERROR_LENGTH]


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # A broken __str__ must not keep a message from being failed.
        return ""


def _redact(value: Any, levels: int) -> Any:
    if isinstance(value, str):
        return _mask(value)
    if not isinstance(value, dict | list | tuple):
        return value
    if not levels:
        raise LimitExceeded(f"The value is nested more than {_DEEPEST} levels deep. Flatten it.")
    if isinstance(value, dict):
        return {
            _redact(key, 0) if isinstance(key, str) else key: (
                MASK if _is_secret(key, item) else _redact(item, levels - 1)
            )
            for key, item in value.items()
        }
    return [_redact(item, levels - 1) for item in value]


def _is_secret(key: object, item: object) -> bool:
    return item is not None and isinstance(key, str) and bool(_IS_SECRET_NAME.search(key))


def _mask(text: str) -> str:
    # Masking one credential can put the next at the start of a word, so go on until nothing changes.
    for _ in range(8):
        before = text
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\g<keep>{MASK}", text)
        if text == before:
            return text
    return MASK
