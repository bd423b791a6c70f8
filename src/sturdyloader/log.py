"""Log lines that were asked for. `sturdyloader run` imports this everywhere, so it stays light."""


def say(text: str) -> None:
    """Log at INFO. That is hidden by default, but this shows unless the logger's level is set."""
    import logging

    logger = logging.getLogger("sturdyloader")
    record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, text, (), None)
    if logger.level <= logging.INFO:
        handler = logger if logger.hasHandlers() else logging.lastResort
        if handler is not None:
            handler.handle(record)
