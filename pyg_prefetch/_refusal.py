"""How the package says that something cannot be done, and what the user can do about it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    """Why a path, an engine or an option cannot serve a loader.

    The same value appears in `stats.reason`, in a warning or in an error, depending on whether
    the user has asked for what is refused.
    """

    cause: str  # a clause, such as "the loader has batch_size=None"
    remedy: str = ""  # a sentence, if there is something that the user can change

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}" if self.remedy else self.cause


@dataclass(frozen=True)
class Obstacle:
    """A refusal that shows only when an epoch is set up, such as a lack of GPU memory."""

    refusal: Refusal
    # Whether something that should have worked did not. The user is then warned, and later epochs
    # do not try again.
    is_failure: bool = False


class ObstacleError(Exception):
    """Ends the set-up of an epoch. The decision is then made again, knowing of the obstacle."""

    def __init__(self, refusal: Refusal, is_failure: bool = False) -> None:
        super().__init__(refusal, is_failure)
        self.obstacle = Obstacle(refusal, is_failure)
