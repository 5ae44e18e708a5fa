"""The round kernels of secure aggregation. The masked update itself goes to `update_model`."""

from ...errors import ProtocolError, Refusal
from ...messages.requests import Reply
from ...rounds.job import Job
from ...rounds.kernels import RoundKernel
from . import messages as m
from .round import Phase, SecureRound


def _round(job: Job, client: str, request: m.InSession, phase: Phase) -> SecureRound:
    """Returns the open round, or raises a `Refusal` unless the client has a part in this phase of it."""
    round = job.round_for(client)
    if not isinstance(round, SecureRound):
        raise Refusal("unknown", "the protocol is not secure")
    round.expect(client, request.session, phase, job.clock())
    return round


def _expect_peers(given: object, peers: set[str]) -> None:
    if given != peers:
        raise Refusal("malformed", "there should be one share for each neighbour")


class ExchangeKeysKernel(RoundKernel):
    """Takes a client's two public keys."""

    request = m.ExchangeKeys

    def handle(self, job: Job, client: str, request: m.ExchangeKeys) -> Reply:
        from .primitives import agree, new_secret

        round = _round(job, client, request, Phase.KEYS)
        try:
            for key in request.keys.cipher, request.keys.mask:
                agree(new_secret(), bytes.fromhex(key), "check")
        except ProtocolError as error:
            raise Refusal("malformed", str(error)) from None
        round.answer(client, Phase.KEYS, request, job.clock())
        return Reply()


class GetKeysKernel(RoundKernel):
    """Gives a client the cohort, and its neighbours' keys."""

    request = m.GetKeys

    def handle(self, job: Job, client: str, request: m.GetKeys) -> m.Cohort:
        round = _round(job, client, request, Phase.SHARES)
        if round.phase < Phase.SHARES:
            return m.Cohort(ready=False)
        sent = round.answers[Phase.KEYS]
        holders = {peer: sent[peer].keys for peer in round.holders[client]}
        members = {member: request.keys.cipher for member, request in sent.items()}
        return m.Cohort(you=client, members=members, holders=holders, threshold=round.threshold)


class ShareSecretsKernel(RoundKernel):
    """Takes a client's encrypted shares."""

    request = m.ShareSecrets

    def handle(self, job: Job, client: str, request: m.ShareSecrets) -> Reply:
        round = _round(job, client, request, Phase.SHARES)
        _expect_peers(request.boxes.keys(), set(round.holders.get(client, ())) - {client})
        round.answer(client, Phase.SHARES, request.boxes, job.clock())
        return Reply()


class GetSecretsKernel(RoundKernel):
    """Gives a client the shares that are meant for it."""

    request = m.GetSecrets

    def handle(self, job: Job, client: str, request: m.GetSecrets) -> m.Boxes:
        round = _round(job, client, request, Phase.UPDATES)
        if round.phase < Phase.UPDATES:
            return m.Boxes(ready=False)
        sent = round.answers[Phase.SHARES]
        return m.Boxes(boxes={p: sent[p][client] for p in round.holders[client] if p != client and p in sent})


class GetClientListKernel(RoundKernel):
    """Lists the survivors, whose masked updates are in the sum."""

    request = m.GetClientList

    def handle(self, job: Job, client: str, request: m.GetClientList) -> m.Survivors:
        round = _round(job, client, request, Phase.SIGNATURES)
        if round.phase < Phase.SIGNATURES:
            return m.Survivors(ready=False)
        return m.Survivors(clients=list(round.reports.clients))


class PushListSignatureKernel(RoundKernel):
    """Takes a client's signature on the list that it was shown."""

    request = m.PushListSignature

    def handle(self, job: Job, client: str, request: m.PushListSignature) -> Reply:
        round = _round(job, client, request, Phase.SIGNATURES)
        round.answer(client, Phase.SIGNATURES, request.signature, job.clock())
        return Reply()


class GetListSignaturesKernel(RoundKernel):
    """Gives a client everyone's signatures, to compare with its own list."""

    request = m.GetListSignatures

    def handle(self, job: Job, client: str, request: m.GetListSignatures) -> m.Signatures:
        round = _round(job, client, request, Phase.UNMASKING)
        if round.phase < Phase.UNMASKING:
            return m.Signatures(ready=False)
        return m.Signatures(signatures=round.answers[Phase.SIGNATURES])


class ReconstructSecretsKernel(RoundKernel):
    """Takes the shares that remove the masks from the sum."""

    request = m.ReconstructSecrets

    def handle(self, job: Job, client: str, request: m.ReconstructSecrets) -> Reply:
        round = _round(job, client, request, Phase.UNMASKING)
        _expect_peers(request.shares.keys(), round.answers[Phase.SHARES].keys() & round.holders[client])
        round.answer(client, Phase.UNMASKING, request.shares, job.clock())
        return Reply()
