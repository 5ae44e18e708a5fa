"""The requests and replies of secure aggregation. Bytes are written in hexadecimal."""

from typing import Annotated

from pydantic import Field, StringConstraints

from ....config.options import Options
from ...messages.requests import Reply, Request

MIN_CLIENTS = 3
"""The fewest clients in a sum. With two, each could read the other's update."""

Key = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Signature = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{128})?$")]
Box = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{184}$")]


class InSession(Request):
    reply = Reply

    session: str = Field(max_length=64)
    """The session in the assignment's terms. Each attempt has its own."""


class Awaited(Reply):
    ready: bool = True

    @property
    def pending(self) -> bool:
        return not self.ready


class PublicKeys(Options):
    cipher: Key
    mask: Key
    signature: Signature = ""


class ExchangeKeys(InSession):
    kernel = "exchange_keys"

    keys: PublicKeys
    commitment: Key
    """A digest of its own mask's seed, by which the server knows that it has rebuilt that."""


class Cohort(Awaited):
    you: str = ""
    members: dict[str, str] = Field(default_factory=dict)
    """Maps each member to its cipher key, which is new for each attempt."""
    holders: dict[str, PublicKeys] = Field(default_factory=dict)
    """The client and its neighbours. Their places in order of id number their shares, from 1."""
    threshold: int = 0


class GetKeys(InSession):
    kernel = "get_keys"
    reply = Cohort


class ShareSecrets(InSession):
    kernel = "share_secrets"

    boxes: dict[str, Box]
    """Encrypted shares, by the neighbour that they are for."""


class Boxes(Awaited):
    boxes: dict[str, Box] = Field(default_factory=dict)
    """Encrypted shares, by the neighbour that they are from."""


class GetSecrets(InSession):
    kernel = "get_secrets"
    reply = Boxes


class Survivors(Awaited):
    clients: list[str] = Field(default_factory=list)


class GetClientList(InSession):
    kernel = "get_client_list"
    reply = Survivors


class PushListSignature(InSession):
    kernel = "push_list_signature"

    signature: Signature


class Signatures(Awaited):
    signatures: dict[str, Signature] = Field(default_factory=dict)


class GetListSignatures(InSession):
    kernel = "get_list_signatures"
    reply = Signatures


class ReconstructSecrets(InSession):
    kernel = "reconstruct_secrets"

    shares: dict[str, Key]
    """For a survivor, the share of its own mask's seed. For one that dropped out, that of its mask key."""
