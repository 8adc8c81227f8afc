"""The controller's log, as JSON lines on standard error."""

import logging

import orjson

from controller.snapshot.clock import format_time

_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "message"}


class JsonLog(logging.Formatter):
    """A constant message plus fields, with the number of the pass that it belongs to."""

    passes = 0

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": format_time(record.created), "level": record.levelname.lower(), "message": record.getMessage()}
        fields = {key: value for key, value in vars(record).items() if key not in _RECORD_FIELDS}
        trace = {"trace": self.formatException(record.exc_info)} if record.exc_info else {}
        return orjson.dumps({**line, "pass": self.passes, **fields, **trace}, default=str).decode()


def set_up(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLog())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
