"""The base of every error that this package raises on purpose."""


class NkilibError(Exception):
    """A refused request. The message names the cause and, where there is one, the fix."""


class ConfigError(NkilibError, ValueError):
    """An argument, option, file or environment variable holds a value that cannot be used."""


class BackendError(NkilibError, RuntimeError):
    """The back end that a call needs is not chosen, not installed or has no device."""


class MissingExtraError(NkilibError, ImportError):
    """A feature needs a package that only one of the optional extras installs."""
