"""Output of bounded size, however much a rank prints."""

KEPT = 32 * 2**10
"""How many characters are kept at each end."""


class BoundedText:
    """A text buffer that keeps the beginning and the end, and drops the middle."""

    def __init__(self) -> None:
        self._head = self._tail = ""
        self._cut = False

    def add(self, text: str) -> None:
        room = KEPT - len(self._head)
        self._head += text[:room]
        tail = self._tail + text[room:]
        self._cut |= len(tail) > KEPT
        self._tail = tail[-KEPT:]

    def take(self) -> str:
        """Return the text, and empty the buffer."""
        gap = "\n... output left out ...\n" if self._cut else ""
        text = self._head + gap + self._tail
        self._head, self._tail, self._cut = "", "", False
        return text


def bounded(text: str) -> str:
    """Cut the middle out of a long text, and escape lone surrogates, which JSON cannot carry."""
    buffer = BoundedText()
    buffer.add(text.encode(errors="backslashreplace").decode())
    return buffer.take()
