"""The contract between the wrapper and whatever makes a loader's batches."""


class Unsupported(Exception):
    """The one way to decline a loader or an option. The message ends up in `stats.reason`.

    It is a clause, such as "the loader has batch_size=None". If the user can change that, a
    sentence that says how follows.
    """
