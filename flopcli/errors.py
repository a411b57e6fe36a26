"""Errors whose message is written for the user: the cause, then the next step."""

from collections.abc import Iterable


class FlopsError(Exception):
    """A model or a size could not be counted."""


class UsageError(FlopsError, ValueError):
    """An argument or a config file is wrong."""


class LoadError(FlopsError):
    """The model could not be opened, so no size of it can be counted."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing when none is near."""
    from difflib import get_close_matches

    by_lower_case = {word.lower(): word for word in known}
    completions = [word for word in by_lower_case if len(typed) > 3 and word.startswith(typed.lower())]
    nearest = get_close_matches(typed.lower(), completions or by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def summarize(error: BaseException) -> str:
    """Any exception as one short line."""
    if isinstance(error, FlopsError):
        return str(error)
    line = " ".join(str(error).strip().split("\n\n")[0].split()).rstrip(".")
    return f"{type(error).__name__}: {line[:240]}" if line else type(error).__name__


def missing_extra(package: str, extra: str) -> LoadError:
    return LoadError(
        f"{package} is not installed. Run: pip install {package} (or pip install 'flopcli[{extra}]' from its source)"
    )
