"""Names that the real package has and whose work is not simulated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


def unmodelled(*names: str) -> dict[str, Callable[..., NoReturn]]:
    """A function for each name. Importing one is harmless, and calling it says that the gap is the simulator's."""

    def stand_in(name: str) -> Callable[..., NoReturn]:
        def refuse(*arguments: Any, **options: Any) -> NoReturn:
            raise NotImplementedError(f"Gaudi has {name}, but the simulator does not model it.")

        return refuse

    return {name: stand_in(name) for name in names}
