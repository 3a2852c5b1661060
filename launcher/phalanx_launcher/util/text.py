"""How names, counts and times are put before the user."""


def printable(text: str) -> str:
    """Names and messages come from users and from other nodes: they stay text, and on one line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def effective_time(elapsed: float, kept: float | None, ran: float | None) -> str:
    if kept is None:
        bound = f"workers ran for {(ran or 0) / elapsed:.1%} of {duration(elapsed)}"
        return f"unknown, as the script has made no State; {bound}"
    return f"{kept / elapsed:.1%} ({duration(kept)} of {duration(elapsed)} in steps that were kept)"
