"""The error that users can act on."""


class UserError(ValueError):
    """Bad input or an unsuitable machine. The message names the cause and the remedy."""
