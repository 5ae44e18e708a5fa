"""ONNX Runtime, on a named device."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ..errors import SplitError, UnavailableError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read at import

import onnxruntime as ort


def provider_of(device: str) -> tuple[str, dict[str, str]]:
    """`cpu`, `cuda:1` or any other execution provider, with or without its suffix."""
    name, _, index = device.partition(":")
    providers = {p.lower().removesuffix("executionprovider"): p for p in ort.get_available_providers()}
    if (provider := providers.get(name.lower().removesuffix("executionprovider"))) is None:
        raise UnavailableError(
            f"this ONNX Runtime has no provider for {device}. It has {', '.join(providers)}"
        )
    return provider, {"device_id": index} if index else {}


@cache
def _share_an_arena() -> None:
    """An arena each would keep every piece's memory, and plain malloc fragments to twice the need."""
    kinds = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    with suppress(RuntimeError):  # the host has registered its own
        ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", *kinds), ort.OrtArenaCfg({}))


class Runner:
    """A `lean` runner is one of many: they share their memory, and their threads don't spin."""

    def __init__(self, proto: Any, device: str = "cpu", threads: int = 0, lean: bool = False) -> None:
        options, provider = ort.SessionOptions(), provider_of(device)
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        if lean:
            _share_an_arena()
            options.enable_mem_pattern = False
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = ort.InferenceSession(
                proto.SerializeToString(), options, [provider], enable_fallback=False
            )
        except Exception as error:  # its classes share no base but this
            raise SplitError(f"ONNX Runtime can't load the model on {device}: {error}") from error
        if provider[0] not in self._session.get_providers():
            raise UnavailableError(f"{provider[0]} failed to start for {device}")

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return list(self._session.run(names, feeds))
        except Exception as error:
            raise SplitError(f"ONNX Runtime can't run the model: {error}") from error
