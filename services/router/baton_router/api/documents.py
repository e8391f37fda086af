"""Files in a chat. The model reads those that are text."""

import base64
import string

from baton_router.api.errors import ApiError

_SLICE_CHARS = 2**20
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))
_MARKS = {b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def document(parts: list[str], **labels: str | None) -> str:
    """The text in tags, which keep it apart from the rest of its message."""
    head = "".join(f"<{name}>{label}</{name}>\n" for name, label in labels.items() if label)
    text = "\n".join(parts)
    return f"<document>\n{head}{text}\n</document>\n"


def file_text(data: str | None, param: str) -> str:
    """`data` is base64, bare or in a data URL. None stands for a file that is kept elsewhere."""
    if data is None:
        raise ApiError(param, "Baton neither stores nor fetches files: send the text itself.")
    try:
        raw = from_base64(data, data.find(",") + 1)
        text = raw.decode(_MARKS.get(raw[:2], "utf-8-sig"))
    except UnicodeDecodeError:
        text = None
    except ValueError:
        raise ApiError(param, "its base64 is malformed.") from None
    if text is None or text.startswith("%PDF-") or "\0" in text:
        problem = "Baton reads only text files in UTF-8 or UTF-16. Send a PDF as text or as images."
        raise ApiError(param, problem, code="unsupported_parameter")
    return text.replace("\r\n", "\n")


def from_base64(text: str, payload: int) -> bytes:
    """From `payload` on. In slices, because the decoder holds the GIL. May raise ValueError."""
    parts, rest = [], b""
    for start in range(payload, len(text), _SLICE_CHARS):
        digits = text[start : start + _SLICE_CHARS].encode("ascii")
        digits = rest + digits.translate(None, _NOT_BASE64)
        whole = len(digits) // 4 * 4
        parts.append(base64.urlsafe_b64decode(digits[:whole]))
        rest = digits[whole:]
    return b"".join([*parts, base64.urlsafe_b64decode(rest + b"==")])
