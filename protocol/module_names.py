"""Checks the names of modules that a user gives, in a call or on the command line."""

from collections.abc import Iterable


def module_names(argument: str, given: str | Iterable[str]) -> list[str]:
    """The names in order, each once. One string may hold several, with commas between them."""
    if not isinstance(given, Iterable):
        raise TypeError(f'{argument} takes names of modules, such as ["pandas"], not {given!r}.')
    names = []
    for entry in [given] if isinstance(given, str) else given:
        if not isinstance(entry, str):
            raise TypeError(f'{argument} takes names of modules, such as "pandas", not {entry!r}.')
        names += entry.replace(",", " ").split()
    for name in names:
        if not all(word.isidentifier() for word in name.split(".")):
            raise ValueError(
                f"{argument} has {name!r}, which is not the name of a module. Give it as you would "
                'to import, such as "sklearn.linear_model".'
            )
    return list(dict.fromkeys(names))
