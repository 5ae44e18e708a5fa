"""A client's side of secure aggregation (Bonawitz et al., 2017)."""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from ..errors import ProtocolError, TensorError, ignoring
from ..messages.requests import Request, UpdateModel
from ..messages.training import Update
from ..tensors.model import Model, as_model
from . import messages as m, primitives as crypto
from .ring import parts_of, to_ring


def masked_turn(
    update: Update,
    base: Model,
    job: str,
    iteration: int,
    terms: Any,
    identities: crypto.Identities | None,
    committed_to: Callable[[], None],
) -> Generator[Request, Any, None]:
    """`committed_to` is called once this update may be unmasked in a sum."""
    session, model = terms["session"], as_model(update.model)
    floats, others = parts_of(base)
    change = np.concatenate(
        [floats.change(model) if update.change is None else update.change, others.change(model)]
    )
    if update.weight > terms["max_weight"]:
        raise TensorError(f"the weight {update.weight:g} is above rounds.max_weight, {terms['max_weight']:g}")
    vector = to_ring(change, update.weight, terms["precision"], terms["clients"])
    cipher_key, mask_key, seed = (crypto.new_secret() for _ in range(3))

    def sign(*parts: Any) -> str:
        return identities.sign(crypto.statement(job, iteration, session, *parts)).hex() if identities else ""

    def signed(client: str, signature: str, *parts: Any) -> bool:
        return not identities or identities.vouches(
            client, bytes.fromhex(signature), crypto.statement(job, iteration, session, *parts)
        )

    cipher, mask = (crypto.public_key(key).hex() for key in (cipher_key, mask_key))
    own = m.PublicKeys(cipher=cipher, mask=mask, signature=sign("keys", cipher, mask))
    yield m.ExchangeKeys(session=session, keys=own, commitment=crypto.statement(seed.hex()).hex())

    cohort = yield m.GetKeys(session=session)
    me, holders, threshold, members = (
        cohort.you,
        cohort.holders,
        cohort.threshold,
        sorted(set(cohort.members)),
    )
    _insist(
        holders.get(me) == own,
        "the cohort doesn't hold this client's keys",
    )
    _insist(
        max(m.FEWEST - 1, len(holders) // 2) < threshold <= len(holders), "the threshold is not a majority"
    )
    _insist(len(members) <= terms["clients"], "the cohort is larger than was announced")
    for peer, keys in holders.items():
        _insist(
            signed(peer, keys.signature, "keys", keys.cipher, keys.mask),
            f"the keys of {peer} are not signed by it",
        )
        _insist(cohort.members.get(peer) == keys.cipher, f"the cohort holds another key for {peer}")
    channels = {
        p: crypto.agree(cipher_key, bytes.fromhex(k.cipher), "shares") for p, k in holders.items() if p != me
    }
    # It holds this client's fresh key, so no signature or share from an earlier attempt fits it.
    view = crypto.statement(job, iteration, session, sorted(cohort.members.items()), threshold).hex()

    pairs = zip(
        *(crypto.split_secret(secret, threshold, len(holders)) for secret in (seed, mask_key)), strict=True
    )
    shares = dict(zip(sorted(holders), map(b"".join, pairs), strict=True))
    boxes = {
        p: crypto.seal(key, shares[p], crypto.statement(view, me, p)).hex() for p, key in channels.items()
    }
    yield m.ShareSecrets(session=session, boxes=boxes)

    received = (yield m.GetSecrets(session=session)).boxes
    _insist(
        received.keys() <= channels.keys() and len(received) + 1 >= threshold, "too few peers sent shares"
    )
    held = {
        p: crypto.unseal(channels[p], bytes.fromhex(box), crypto.statement(view, p, me))
        for p, box in received.items()
    }
    masks = [(crypto.agree(mask_key, bytes.fromhex(holders[peer].mask), "mask"), me < peer) for peer in held]
    crypto.apply_masks(vector, [(seed, True), *masks])
    with ignoring("repeated"):
        yield UpdateModel(iteration=iteration, tensors={f"masked:{session}": vector})

    survivors = set((yield m.GetClientList(session=session)).clients)
    committed_to()
    held[me], majority = shares[me], max(m.FEWEST - 1, len(members) // 2)
    enough = len(survivors) > majority and len(survivors & held.keys()) >= threshold
    _insist(
        me in survivors and survivors <= set(members) and enough,
        "the survivors are too few to hide an update",
    )
    yield m.PushListSignature(session=session, signature=sign("survivors", view, sorted(survivors)))

    signatures = (yield m.GetListSignatures(session=session)).signatures
    agreed = [
        signed(peer, signature, "survivors", view, sorted(survivors))
        for peer, signature in signatures.items()
    ]
    same = all(agreed) and len(signatures.keys() & survivors) > majority
    _insist(same, "the server has shown other clients another list of survivors")

    # One share of each peer, once: with both, the server could unmask that peer alone.
    revealed = {peer: (both[:32] if peer in survivors else both[32:]).hex() for peer, both in held.items()}
    yield m.ReconstructSecrets(session=session, shares=revealed)


def _insist(condition: bool, reason: str) -> None:
    if not condition:
        raise ProtocolError(f"this client has stopped, and revealed nothing: {reason}")
