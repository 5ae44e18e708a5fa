"""The pytest plugin. It imports nothing of ours until a test asks for a fixture."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from .. import testing

if TYPE_CHECKING:
    from ...config.settings import Settings
    from ...containers.container import Container

pytest.register_assert_rewrite(f"{testing.__name__}.contracts")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kernelyard(*files, **sections): the settings of `ky_container`")


@pytest.fixture
def ky_settings(request: pytest.FixtureRequest) -> "Settings":
    """The settings of the `kernelyard` marker: its files, then its sections. The environment is ignored."""
    import json

    from ...containers.container import load_settings

    marker = request.node.get_closest_marker("kernelyard") or pytest.mark.kernelyard
    beside = {name: request.path.parent / name for name in marker.args}
    files = [path if path.is_file() else name for name, path in beside.items()]
    sections = [f"{name}={json.dumps(value, default=str)}" for name, value in marker.kwargs.items()]
    return load_settings(*files, set=sections, environ={})


@pytest.fixture
def ky_container(ky_settings: "Settings") -> "Container":
    """A fresh container."""
    from ...containers.container import build_container

    return build_container(ky_settings)


@pytest.fixture
def ky_override(ky_container: "Container") -> Iterator[Callable[..., object]]:
    """`ky_override(name=fake)` replaces providers of `ky_container` until the test ends."""
    with ExitStack() as stack:
        yield lambda **fakes: stack.enter_context(testing.override(ky_container, **fakes))


@pytest.fixture
def ky_clock(ky_override: Callable[..., object]) -> "testing.FakeClock":
    """A fake clock, which `ky_container` uses."""
    clock = testing.FakeClock()
    ky_override(clock=clock)
    return clock


@pytest.fixture
def ky_federation(ky_container: "Container") -> Iterator[Callable[..., "testing.Federation"]]:
    """`ky_federation(model)` opens a federation on `ky_container`, which closes with the test."""
    with ExitStack() as stack:

        def open_federation(*args: Any, **kwargs: Any) -> "testing.Federation":
            return stack.enter_context(testing.Federation(ky_container, *args, **kwargs))

        yield open_federation
