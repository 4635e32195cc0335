"""Names that users give, in any script and however their keyboard composes an accent."""

import re
import unicodedata

_NAME = re.compile(r"\w[\w .-]*")


def is_name(text: str) -> bool:
    """Tell whether it has only letters with their marks, digits, spaces and `._-`."""
    letters = (char for char in text if not unicodedata.category(char).startswith("M"))
    return bool(_NAME.match(text) and _NAME.fullmatch("".join(letters)))


def composed(text: str) -> str:
    """Give the form in which two spellings of one name are equal."""
    return unicodedata.normalize("NFC", text)
