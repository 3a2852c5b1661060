"""Makes text safe to print."""


def printable(text: str) -> str:
    """`text` with each character that is not printable escaped, as in a Python literal.

    Names and messages come from users and from other nodes, so they must not start a line or steer the terminal.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
