from ...client.halves import ClientStage, Terms
from ...messages.training import Update
from ...tensors.changes import Flat
from ...tensors.model import Model, as_model
from .mechanism import add_noise, clip


class Privatiser(ClientStage):
    """Sends no weight, metric or integer tensor of the client's own. It clips and noises where told to."""

    withholds = True

    def conceals(self, terms: Terms) -> bool:
        return terms["clip"] is not None

    def send(self, update: Update, base: Model, terms: Terms) -> Update:
        floats = Flat.of_floats(base, self.space)
        model = as_model(update.model)
        if terms["clip"] is None:
            return Update({**base, **{name: model[name] for name in floats.spans}})
        change = floats.change(model)
        clip(change, terms["clip"])
        add_noise(change, terms["noise"])
        return Update(floats.moved(change))
