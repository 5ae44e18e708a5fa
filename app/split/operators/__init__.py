"""How each operator is split. These modules import no ONNX library, so listing them is quick."""
