"""All that is wrong with a job's settings, gathered so that one launch reports it."""

import contextlib
from collections.abc import Iterable, Iterator

from trimtab.errors import InputError

MOST = 100


class SettingsError(InputError):
    """One problem is one line. Several are a heading, and a line each."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def text(self) -> str:
        lines = [problem.replace("\n", "\\n") for problem in self.problems]
        count = f"the first {MOST}" if len(lines) >= MOST else len(lines)
        return "\n  ".join([f"{count} problems in the settings:"] * (len(lines) > 1) + lines)


class Problems:
    """A setting whose value could not be read is in doubt. What would follow from its absence is
    then no problem of its own.
    """

    def __init__(self) -> None:
        self._found: dict[str, None] = {}
        self._in_doubt: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, problem: str, unless_in_doubt: Iterable[str] = ()) -> None:
        if not self.doubts(unless_in_doubt):
            self._found[problem] = None
        if len(self._found) >= MOST:
            self.report()

    def doubt(self, names: Iterable[str]) -> None:
        self._in_doubt.update(names)

    def doubts(self, names: Iterable[str]) -> bool:
        return not self._in_doubt.isdisjoint(names)

    @contextlib.contextmanager
    def noting(self, *in_doubt: str) -> Iterator[None]:
        """Bad input ends the block only, and leaves these settings in doubt."""
        try:
            yield
        except InputError as error:
            if len(self._found) >= MOST:
                raise
            self.doubt(in_doubt)
            for problem in error.problems if isinstance(error, SettingsError) else [str(error)]:
                self.add(problem)

    def report(self) -> None:
        if self._found:
            raise SettingsError(*self._found) from None
