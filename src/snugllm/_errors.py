"""Errors that a user can act on. Each message is one line that names the cause and the remedy."""


class ConfigError(ValueError):
    """The options, the model's files or the machine rule out starting the engine."""


class RequestError(ValueError):
    """One request is invalid. The engine and all other requests carry on."""
