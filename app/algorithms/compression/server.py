import math

from pydantic import Field

from ....config.options import Options as BaseOptions
from ...errors import TensorError
from ...rounds.stage import Stage, Terms
from ...tensors.model import Model, name_of
from .packing import BLOCK, PREFIX, quantise, unpack


class Int8(Stage):
    """Eight bits a value, in both directions."""

    class Options(BaseOptions):
        download: bool = True
        """Whether the model that clients train on is quantised too. The final one never is."""

    options: Options
    name = "compression"
    traits = ("packed",)
    works_with = ("stale", "refined", "noised")
    reasons = {  # noqa: RUF012
        "masked": "masked values can't be compressed",
        "gradients": "it sends changes to a model, and not gradients",
        "packed": "what is packed already is no longer a model",
    }

    def kept(self, size: int) -> int | None:
        """Returns how many of so many changes are sent, or None for all."""
        return None

    def terms(self) -> Terms:
        return {"kept": self.kept(self.context.parameters().size)}

    def outgoing(self, tensors: Model) -> Model:
        packed = dict(tensors)
        for name in self.context.parameters().spans if self.options.download else ():
            if tensors[name].size >= BLOCK:  # a smaller one would grow
                parts = quantise(packed.pop(name))
                packed[f"{PREFIX}{name_of(tensors[name].dtype)}:{name}"] = parts["codes"]
                packed[f"{PREFIX}scales:{name}"] = parts["scales"]
        return packed

    def incoming(self, tensors: Model, base: Model) -> Model:
        parameters = self.context.parameters(base)
        parts = {name.removeprefix(PREFIX): tensors[name] for name in tensors if name.startswith(PREFIX)}
        whole = {name: tensors[name] for name in tensors if not name.startswith(PREFIX)}
        for name in whole.keys() & parameters.spans.keys():
            raise TensorError(f"tensor {name!r} should be compressed, as the assignment's terms say")
        return parameters.moved(unpack(parts, parameters.size, self.kept(parameters.size)), whole)


class TopK(Int8):
    """Uploads only the largest changes. What a client leaves out is added to its next update."""

    class Options(Int8.Options):
        fraction: float = Field(0.1, gt=0, le=0.5)
        """Of the parameters."""

    options: Options

    def kept(self, size: int) -> int:
        return math.ceil(self.options.fraction * size)
