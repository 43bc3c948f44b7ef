"""Puts the end of a process, or an exception, into one line for an error message."""

import signal


def printable(text: str) -> str:
    """Escapes lone surrogates, which a file name may hold and no message can carry."""
    return text.encode(errors="backslashreplace").decode()


def describe_error(error: BaseException) -> str:
    kind = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
    return printable(f"{kind}: {error}".removesuffix(": "))


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL, which is also how the system ends one that is out of memory"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def describe_stall(stall_timeout: float) -> str:
    return f"stalled: it gave no sign of life for {stall_timeout:g} seconds"
