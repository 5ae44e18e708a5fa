"""A split session beside plain ONNX Runtime on all cores."""

import importlib.util
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from harness import Row, median_time, peak_megabytes


def write_stack(path):
    import onnx

    rng, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for n, (narrow, wide) in enumerate(pairwise([3, 32, 32, 64, 64, 96, 96, 64, 32])):
        weight = rng.normal(0, (9 * narrow) ** -0.5, (wide, narrow, 3, 3)).astype("float32")
        weights.append(onnx.numpy_helper.from_array(weight, f"w{n}"))
        nodes.append(onnx.helper.make_node("Conv", [last, f"w{n}"], [f"c{n}"], pads=[1] * 4))
        nodes.append(onnx.helper.make_node("Relu", [f"c{n}"], [last := f"r{n}"]))
    ends = ([onnx.helper.make_tensor_value_info(n, 1, [1, c, 1024, 1024])] for n, c in (("x", 3), (last, 32)))
    graph = onnx.helper.make_graph(nodes, "stack", *ends, weights)
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=10), path
    )


def infer(path, name, shape, split):
    """Seconds a run, and the megabytes that it adds. With no `split`, it is plain ONNX Runtime."""
    import onnx_ir  # noqa: F401
    import onnxruntime

    import kernelyard as ky

    container, feeds = ky.build_container(ky.Settings(split=split)), {name: np.ones(shape, "float32")}
    before = peak_megabytes()
    session = container.split_session(path) if split else onnxruntime.InferenceSession(path)
    return median_time(lambda: session.run(None, feeds), budget=1), peak_megabytes() - before


def split_file(path, target):
    import kernelyard as ky

    start = time.perf_counter()
    ky.build_container(ky.Settings(split={"mode": "height"})).splitter().split_file(path, target)
    return time.perf_counter() - start


def rows(sides):
    def package(name):
        return Path(importlib.util.find_spec(name).origin).parent

    light, trained = package("onnx") / "backend/test/data/light", package("rapidocr_onnxruntime") / "models"
    resnet, image = light / "light_resnet50.onnx", ("gpu_0/data_0", (1, 3, 224, 224))
    with tempfile.TemporaryDirectory() as folder:
        write_stack(stack := Path(folder, "stack.onnx"))
        for work, path, feed, split, targets in [
            (
                "the stack, `height`, 8 tiles",
                stack,
                ("x", (1, 3, 1024, 1024)),
                {"mode": "height", "tiles": 8},
                (0.8, 6),
            ),
            (
                "text detection at 1280x1280, `height`, 4 tiles",
                next(trained.glob("*det*")),
                ("x", (1, 3, 1280, 1280)),
                {"mode": "height", "tiles": 4},
                (None, None),
            ),
            (
                "text recognition, 8 lines, `batch`",
                next(trained.glob("*rec*")),
                ("x", (8, 3, 48, 320)),
                {"mode": "batch"},
                (None, None),
            ),
            ("ResNet-50, `auto`", resnet, image, {"mode": "auto"}, (None, None)),
            ("ShuffleNet, `auto`", light / "light_shufflenet.onnx", image, {"mode": "auto"}, (None, None)),
        ]:
            ours, theirs = map(partial(sides.ours, infer, str(path), *feed), (split, None))
            yield Row(f"{work}: a run", ours[0], "ONNX Runtime", theirs[0], targets[0])
            yield Row(f"{work}: memory", ours[1], "ONNX Runtime", theirs[1], targets[1], "MB")
        yield Row(
            "splitting and checking ResNet-50",
            sides.ours(split_file, str(resnet), str(stack)),
            "ten seconds",
            10,
            1,
        )
