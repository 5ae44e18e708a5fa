"""The base of settings that a whole file can hold."""

from typing import Any, Self

from pydantic import PrivateAttr, ValidationError

from ..app.errors import SettingsError
from .fields import single_items
from .options import Section, problems_of
from .origins import Origins


class Document(Section):
    """Settings that know where their values came from. A mistake in them is a `SettingsError`."""

    _origins: Origins = PrivateAttr(default_factory=Origins)

    def __init__(self, /, **values: Any) -> None:
        origins = Origins(singles=tuple(single_items(type(self), values)))
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingsError(origins.locate(problems_of(error, type(self)))) from None
        self._origins = origins

    @property
    def origins(self) -> Origins:
        return self._origins

    def read_from(self, origins: Origins) -> Self:
        """Returns a copy that has these origins, with its paths made absolute."""
        origins = origins.with_singles(self._origins.singles)
        settings: Self = origins.anchor(self)
        settings._origins = origins
        return settings
