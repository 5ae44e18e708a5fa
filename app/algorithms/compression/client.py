from dataclasses import replace

from ...client.halves import ClientStage, Terms
from ...messages.training import Plan, Update
from ...tensors.model import Array, Model, as_model, dtype_of
from .packing import PREFIX, dequantise, pack, unpack


class Compressor(ClientStage):
    """Packs each change, and remembers what that left out, to add to the next."""

    part = "stages"

    def receive(self, tensors: dict[str, Array], plan: Plan, terms: Terms) -> dict[str, Array]:
        model = {name: array for name, array in tensors.items() if not name.startswith(PREFIX)}
        for key in tensors.keys() - model.keys():
            _, dtype, name = key.split(":", 2)
            if dtype != "scales":
                values = dequantise(tensors[key], tensors[f"{PREFIX}scales:{name}"])
                model[name] = values.astype(dtype_of(dtype))
        return model

    def send(self, update: Update, base: Model, terms: Terms) -> Update:
        parameters = self.parameters(base, terms)
        model = as_model(update.model)
        change = parameters.change(model)
        change += self.memory.get("left_out", 0)
        parts = pack(change, terms["kept"])
        self.memory["left_out"] = change - unpack(parts, parameters.size, terms["kept"])
        whole = {name: array for name, array in model.items() if name not in parameters.spans}
        return replace(update, model=whole | {PREFIX + name: array for name, array in parts.items()})
