"""Names and messages come from users and from other nodes: they stay text, and on one line."""


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
