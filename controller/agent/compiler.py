"""What a failed build's log says."""

import re

_ERROR = re.compile(r"\S+:\d+(:\d+)?: (fatal )?error: .*|ERROR: modpost: .*")
# buildah quotes the Dockerfile's commands, before it runs them and when they fail.
_QUOTES_A_COMMAND = re.compile(r'^.*\bSTEP [\d"].*$', re.MULTILINE)
STARVED = "Starved"
_STARVATION = re.compile(
    r"Killed signal terminated|terminated with signal 9|(^|\] )Killed$|\] Error 137$|virtual memory exhausted"
    r"|out of memory allocating|Cannot allocate memory|[Nn]o space left on device|^It was stopped after",
    re.MULTILINE,
)
_ERRORS, _LAST_LINES = 3, 5


def errors_in(log: str) -> str:
    """The compiler's first errors, which make's own last words never repeat; or else the log's end."""
    errors = list(dict.fromkeys(found[0] for found in _ERROR.finditer(_QUOTES_A_COMMAND.sub("", log))))[:_ERRORS]
    return " | ".join(errors or [line.strip() for line in log.splitlines() if line.strip()][-_LAST_LINES:])


def was_starved(log: str) -> bool:
    """Whether it ran out of memory, disk or time. That is no word against the source."""
    return log.rstrip().endswith("exit status 137") or bool(_STARVATION.search(_QUOTES_A_COMMAND.sub("", log)))
