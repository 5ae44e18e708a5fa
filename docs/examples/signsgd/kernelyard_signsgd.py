"""SignSGD with error feedback (Karimireddy et al., 2019): one bit a parameter, and one scale."""

from dataclasses import replace

import numpy as np

import kernelyard as ky

BITS = "sign:bits"
SCALE = "sign:scale"


class SendSigns(ky.ClientStage):
    """Sends the signs of a change. What they leave out is added to the next change."""

    def send(self, update, base, terms):
        parameters = self.parameters(base, terms)
        change = parameters.change(update.model)
        change += self.memory.get("left_out", 0)
        scale = np.abs(change).mean()
        self.memory["left_out"] = change - np.where(change > 0, scale, -scale)
        rest = {name: array for name, array in update.model.items() if name not in parameters.spans}
        return replace(update, model=rest | {BITS: np.packbits(change > 0), SCALE: np.array(scale)})


class Sign(ky.Stage):
    """Uploads one bit for each parameter. Buffers travel as they are."""

    traits = ("packed",)
    works_with = ("noised", "refined", "stale")

    def incoming(self, tensors, base):
        parameters = self.context.parameters(base)
        rest = dict(tensors)
        bits = rest.pop(BITS, np.empty(()))
        scale = rest.pop(SCALE, np.empty(0))
        if bits.dtype != np.uint8 or bits.shape != ((parameters.size + 7) // 8,) or scale.shape:
            raise ky.TensorError(f"{BITS!r} should hold a bit for each parameter, and {SCALE!r} one number")
        positive = np.unpackbits(bits, count=parameters.size)
        return parameters.moved(np.where(positive, float(scale), -float(scale)), rest)


def register(container):
    container.compressions.register("sign", Sign, client=SendSigns)
