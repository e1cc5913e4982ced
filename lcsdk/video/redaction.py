"""Masks the passwords and query values of a source in everything that is printed."""

import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, unquote_plus

MASK = "***"

Span = tuple[int, int]

# Matches up to the last @, because users paste passwords with an unescaped @, / or #.
_USERINFO_PASSWORD = re.compile(r":/+[^:/]*:(.+)(?=@)", re.DOTALL)
# The text after a host's first colon: a port, or the rest of an IPv6 address.
_PORT = re.compile(r"\d+[/?]|[\da-fA-F:]*\]")
# Credentials outside a query: in a URL's path, or in a property of a GStreamer element.
_NAMED_CREDENTIAL = re.compile(
    r"""(?:pass\w*|pwd?|psw|pas|token|secret|key|auth|signature)\s*=\s*("[^"]*"|'[^']*'|[^&\s]+)""",
    re.IGNORECASE,
)
# A parameter without "name=" is a value. Trailing "=" is base64 padding.
_QUERY_VALUE = re.compile(r"(?:[\w.\[\]%-]+=(?!=*(?:&|$)))?([^&]+)")
# Index of arg_start among the fields of /proc/self/stat that follow the process name.
_ARGUMENT_ADDRESS_INDEX = 45


def redact_source(source: str) -> str:
    """Return `source`, a URL or a text that contains URLs, with each secret replaced by `MASK`."""
    parts: list[str] = []
    position = 0
    for start, end in sorted(_find_secrets(source)):
        if start > position:  # else it overlaps the previous secret
            parts += source[position:start], MASK
        position = max(position, end)
    return "".join(parts) + source[position:]


def redact_message(message: str, source: str) -> str:
    """Mask a decoder's `message`, which can quote a secret of `source` decoded or in part."""
    secrets = {source[start:end].strip("\"'") for start, end in _find_secrets(source)}
    secrets |= {decode(secret) for secret in secrets for decode in (unquote, unquote_plus)}
    secrets |= {part for secret in secrets for part in re.split(r"[@/?#:!\s]", secret)}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # Masking a short secret inside a word or an IP address would reveal it.
        pattern = re.escape(secret)
        if len(secret) <= 3:
            pattern = rf"(?<![a-zA-Z0-9])(?<!\d\.){pattern}(?![a-zA-Z0-9]|\.\d)"
        message = re.sub(pattern, MASK, message)
    return redact_source(message)


def redact_process_argument(source: str) -> None:
    """Mask `source` in this process's command line, which every local user can read."""
    original = os.fsencode(source)
    replacement = os.fsencode(redact_source(source))[: len(original)].ljust(len(original))
    if replacement == original:
        return
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARGUMENT_ADDRESS_INDEX:][:2])
    arguments = ctypes.string_at(start, end - start).replace(original, replacement)
    ctypes.memmove(start, arguments, len(arguments))


def _find_secrets(text: str) -> Iterator[Span]:
    passwords = [match.span(1) for match in _USERINFO_PASSWORD.finditer(text)]
    yield from passwords
    yield from (match.span(1) for match in _NAMED_CREDENTIAL.finditer(text))
    end = 0
    for start in (match.end() for match in re.finditer(r"\?", text)):
        # What looks like a password can also be a port, a path and a query that contains @.
        in_password = "=" not in text[start:] and any(
            first < start <= last and not _PORT.match(text, first) for first, last in passwords
        )
        if start > end and not in_password:
            end = _find_query_end(text, start)
            yield from (match.span(1) for match in _QUERY_VALUE.finditer(text, start, end))


def _find_query_end(text: str, start: int) -> int:
    """Whitespace ends a URL only inside a pipeline or a message, and outside quotes."""
    prefix = text[:start].lstrip()
    if not re.search(r"\s", prefix) or re.match(r"[\w+.-]+://", prefix):
        return len(text)
    terminator = re.compile('"' if prefix.count('"') % 2 else r"\s").search(text, start)
    return terminator.start() if terminator else len(text)
