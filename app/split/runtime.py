"""Runs a model with ONNX Runtime on a named device."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ..errors import SplitError, UnavailableError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read at import

import onnxruntime as ort


def provider_of(device: str) -> tuple[str, dict[str, str]]:
    """Returns the execution provider and its options for a name such as `cpu` or `cuda:1`.

    It raises `UnavailableError` if this ONNX Runtime has no such provider.
    """
    name, _, index = device.partition(":")
    providers = {_short_name(provider): provider for provider in ort.get_available_providers()}
    provider = providers.get(_short_name(name))
    if provider is None:
        raise UnavailableError(
            f"this ONNX Runtime has no provider for {device}. It has {', '.join(providers)}"
        )
    options = {"device_id": index} if index else {}
    return provider, options


def _short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


@cache
def _share_an_arena() -> None:
    """An arena each would keep every piece's memory, and plain malloc fragments to twice the need."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # the host has registered its own
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


class Runner:
    """A runner loads and runs one model, and raises `SplitError` if either fails.

    A `lean` runner is one of many: they share their memory, and their threads don't spin.
    """

    def __init__(self, proto: Any, device: str = "cpu", threads: int = 0, lean: bool = False) -> None:
        provider, provider_options = provider_of(device)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # only fatal errors
        if lean:
            _share_an_arena()
            options.enable_mem_pattern = False
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = ort.InferenceSession(
                proto.SerializeToString(), options, [(provider, provider_options)], enable_fallback=False
            )
        except Exception as error:  # its classes share no base but this
            raise SplitError(f"ONNX Runtime can't load the model on {device}: {error}") from error
        if provider not in self._session.get_providers():
            raise UnavailableError(f"{provider} failed to start for {device}")

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return list(self._session.run(names, feeds))
        except Exception as error:
            raise SplitError(f"ONNX Runtime can't run the model: {error}") from error
