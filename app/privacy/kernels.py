"""The round kernels of secure aggregation. The masked update itself goes to `update_model`."""

from typing import TYPE_CHECKING

from ..errors import ProtocolError, Refusal
from ..messages.requests import Reply
from ..rounds.kernels import RoundKernel
from . import messages as m
from .secure import Phase, SecureAttempt

if TYPE_CHECKING:
    from ..rounds.job import Job


def _attempt(job: "Job", client: str, request: m.InSession, phase: Phase) -> SecureAttempt:
    if not isinstance(attempt := job.attempt_for(client), SecureAttempt):
        raise Refusal("unknown", "the protocol is not secure")
    attempt.expect(client, request.session, phase)
    return attempt


def _expect_peers(given: object, peers: set[str]) -> None:
    if given != peers:
        raise Refusal("malformed", "there should be one share for each neighbour")


class ExchangeKeysKernel(RoundKernel):
    """Takes a client's two public keys."""

    request = m.ExchangeKeys

    def handle(self, job: "Job", client: str, request: m.ExchangeKeys) -> Reply:
        from .primitives import agree, new_secret

        attempt = _attempt(job, client, request, Phase.KEYS)
        try:
            for key in request.keys.cipher, request.keys.mask:
                agree(new_secret(), bytes.fromhex(key), "check")
        except ProtocolError as error:
            raise Refusal("malformed", str(error)) from None
        attempt.answer(client, request.session, Phase.KEYS, request)
        return Reply()


class GetKeysKernel(RoundKernel):
    """Gives a client the cohort, and its neighbours' keys."""

    request = m.GetKeys

    def handle(self, job: "Job", client: str, request: m.GetKeys) -> m.Cohort:
        attempt = _attempt(job, client, request, Phase.SHARES)
        if attempt.phase < Phase.SHARES:
            return m.Cohort(ready=False)
        sent = attempt.answers[Phase.KEYS]
        holders = {peer: sent[peer].keys for peer in attempt.holders[client]}
        members = {member: request.keys.cipher for member, request in sent.items()}
        return m.Cohort(you=client, members=members, holders=holders, threshold=attempt.threshold)


class ShareSecretsKernel(RoundKernel):
    """Takes a client's encrypted shares."""

    request = m.ShareSecrets

    def handle(self, job: "Job", client: str, request: m.ShareSecrets) -> Reply:
        attempt = _attempt(job, client, request, Phase.SHARES)
        _expect_peers(request.boxes.keys(), set(attempt.holders.get(client, ())) - {client})
        attempt.answer(client, request.session, Phase.SHARES, request.boxes)
        return Reply()


class GetSecretsKernel(RoundKernel):
    """Gives a client the shares that are meant for it."""

    request = m.GetSecrets

    def handle(self, job: "Job", client: str, request: m.GetSecrets) -> m.Boxes:
        attempt = _attempt(job, client, request, Phase.UPDATES)
        if attempt.phase < Phase.UPDATES:
            return m.Boxes(ready=False)
        sent = attempt.answers[Phase.SHARES]
        return m.Boxes(
            boxes={p: sent[p][client] for p in attempt.holders[client] if p != client and p in sent}
        )


class GetClientListKernel(RoundKernel):
    """Lists the survivors, whose masked updates are in the sum."""

    request = m.GetClientList

    def handle(self, job: "Job", client: str, request: m.GetClientList) -> m.Survivors:
        attempt = _attempt(job, client, request, Phase.SIGNATURES)
        if attempt.phase < Phase.SIGNATURES:
            return m.Survivors(ready=False)
        return m.Survivors(clients=list(attempt.reports.clients))


class PushListSignatureKernel(RoundKernel):
    """Takes a client's signature on the list that it was shown."""

    request = m.PushListSignature

    def handle(self, job: "Job", client: str, request: m.PushListSignature) -> Reply:
        attempt = _attempt(job, client, request, Phase.SIGNATURES)
        attempt.answer(client, request.session, Phase.SIGNATURES, request.signature)
        return Reply()


class GetListSignaturesKernel(RoundKernel):
    """Gives a client everyone's signatures, to compare with its own list."""

    request = m.GetListSignatures

    def handle(self, job: "Job", client: str, request: m.GetListSignatures) -> m.Signatures:
        attempt = _attempt(job, client, request, Phase.UNMASKING)
        if attempt.phase < Phase.UNMASKING:
            return m.Signatures(ready=False)
        return m.Signatures(signatures=attempt.answers[Phase.SIGNATURES])


class ReconstructSecretsKernel(RoundKernel):
    """Takes the shares that remove the masks from the sum."""

    request = m.ReconstructSecrets

    def handle(self, job: "Job", client: str, request: m.ReconstructSecrets) -> Reply:
        attempt = _attempt(job, client, request, Phase.UNMASKING)
        _expect_peers(request.shares.keys(), attempt.answers[Phase.SHARES].keys() & attempt.holders[client])
        attempt.answer(client, request.session, Phase.UNMASKING, request.shares)
        return Reply()
