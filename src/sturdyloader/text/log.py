"""The logger. `sturdyloader run` imports this everywhere, so it imports nothing until called."""

_written: set[str] = set()


def warn(text: str) -> None:
    import logging

    logging.getLogger("sturdyloader").warning("sturdyloader: %s", text)


def say(text: str) -> None:
    """Log at INFO. That is hidden by default, but this shows unless the logger's level is set."""
    import logging

    logger, line = logging.getLogger("sturdyloader"), f"sturdyloader: {text}"
    handler = logger if logger.hasHandlers() else logging.lastResort
    if logger.level <= logging.INFO and handler is not None:
        handler.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, line, (), None))


def warn_once(text: str) -> None:
    if text not in _written:
        _written.add(text)
        warn(text)


def say_once(text: str) -> None:
    if text not in _written:
        _written.add(text)
        say(text)
