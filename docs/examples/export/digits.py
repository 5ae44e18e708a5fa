"""Trains the digits model, exports it to ONNX and splits it. Needs the `split` extra."""

import numpy as np
import onnx
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import kernelyard as ky

settings = ky.load_settings("digits", set=["job.iterations=10", "split={mode: out_channels, rates: [1, 3]}"])
container = ky.build_container(settings)
weights = load_file(container.simulation().run().model)

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 17]>
    digits (float[N, 64] pixels) => (float[N, 10] scores) {
        sums = Gemm(pixels, hidden_weight, hidden_bias)
        hidden = Relu(sums)
        scores = Gemm(hidden, output_weight, output_bias)
    }
""")
model.graph.initializer.extend(
    onnx.numpy_helper.from_array(w, n.replace(".", "_")) for n, w in weights.items()
)
onnx.save(model, "digits.onnx")
print("shares of the work:", container.splitter().split_file("digits.onnx", "split.onnx").shares)

pixels = (load_digits().data / 16).astype(np.float32)
[scores] = container.split_session("split.onnx").run(None, {"pixels": pixels})
hidden = np.maximum(pixels @ weights["hidden.weight"] + weights["hidden.bias"], 0)
expected = hidden @ weights["output.weight"] + weights["output.bias"]
print("the same digits as the original:", np.array_equal(scores.argmax(axis=1), expected.argmax(axis=1)))
