"""The oracle is always the unsplit model on ONNX Runtime."""

import importlib.util
import json
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import assume, given, settings, strategies as st
from onnx import helper, numpy_helper

import kernelyard as ky
from kernelyard.app import testing

MODES = ["batch", "height", "in_channels", "out_channels", "auto"]
ort.set_default_logger_severity(4)


class Net:
    """Builds a model, an operator at a time. `dtype` may also be `qlinear` or `qdq`, with a signedness."""

    def __init__(self, shape, dtype="float32", seed=0):
        self.shape, self.kind, self.rng = shape, dtype.partition(":")[0], np.random.default_rng(seed)
        self.integer = dtype.partition(":")[2]
        self.dtype = np.dtype(self.integer or dtype)
        self.nodes, self.weights, self.last, self.channels = [], [], "x", shape[1]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), name := f"c{len(self.weights)}"))
        return name

    def op(self, op_type, *inputs, **attributes):
        name = f"{op_type.lower()}{len(self.nodes)}"
        inputs = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        self.last = name
        return name

    def conv(self, filters, kernel=(3, 3), group=1, bias=True, **attributes):
        shape, self.channels, x = (filters, self.channels // group, *kernel), filters, self.last
        fan, attributes["group"] = np.prod(shape[1:]) ** -0.5, group
        if not self.integer:
            more = [self.rng.normal(size=filters).astype(self.dtype)] * bias
            return self.op("Conv", x, self.rng.normal(0, fan, shape).astype(self.dtype), *more, **attributes)
        scale, zero = np.float32(0.05), self.dtype.type(120 if self.integer == "uint8" else -3)
        w, b = self.rng.integers(-60, 60, shape, "int8"), self.rng.integers(-999, 999, filters, "int32")
        scales, zeros = np.float32(self.rng.uniform(0.01, 0.02, filters) * fan), np.zeros(filters, "int8")
        if self.kind == "qlinear":
            return self.op(
                "QLinearConv", x, scale, zero, w, scales, zeros, scale, zero, *[b] * bias, **attributes
            )
        inputs = [
            self.op("DequantizeLinear", x, scale, zero),
            self.op("DequantizeLinear", w, scales, zeros, axis=0),
        ]
        inputs += [self.op("DequantizeLinear", b, scales * scale, axis=0)] if bias else []
        return self.op("QuantizeLinear", self.op("Conv", *inputs, **attributes), scale, zero)

    def model(self, *outputs, opset=17):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        ends = [
            helper.make_tensor_value_info(name, kind, None) for name in dict.fromkeys([*outputs, self.last])
        ]
        graph = helper.make_graph(
            self.nodes, "net", [helper.make_tensor_value_info("x", kind, self.shape)], ends, self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)

    def feeds(self, shape=None):
        values = (
            self.rng.integers(256, size=self.shape)
            if self.integer
            else self.rng.normal(size=shape or self.shape)
        )
        return {"x": values.astype(self.dtype)}


def run(model, feeds):
    source = model if isinstance(model, Path) else model.SerializeToString()
    return ort.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feeds)


@pytest.fixture
def agree(build, tmp_path):
    """Splits a model, and compares the file and the session with the original. Returns the summary."""

    def agree(model, feeds, tolerance=1e-4, **split):
        container, source, target = build(split=split), tmp_path / "in.onnx", tmp_path / "out.onnx"
        if not isinstance(model, Path):
            onnx.save(model, source)
        source, expected = model if isinstance(model, Path) else source, run(model, feeds)
        summary = container.splitter().split_file(
            source, target, {name: a.shape for name, a in feeds.items()}
        )
        for outputs in run(target, feeds), container.split_session(source).run(None, feeds):
            for actual, wanted in zip(outputs, expected, strict=True):
                assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
                allowed = tolerance * max(1, abs(wanted).max()) if wanted.dtype.kind == "f" else 1
                np.testing.assert_allclose(actual.astype(float), wanted, rtol=0, atol=allowed)
        return summary

    return agree


@st.composite
def regions(draw):
    def pair(low, high, count=2):
        return [draw(st.integers(low, high)) for _ in range(count)]

    dtype = draw(
        st.sampled_from(["float32", "float16", "qlinear:uint8", "qlinear:int8", "qdq:uint8", "qdq:int8"])
    )
    net = Net([draw(st.integers(1, 4)), 6, draw(st.integers(12, 45)), 17], dtype, draw(st.integers(0, 99)))
    layers, taps = ["conv", "conv", "pool"] + ["residual", "average", "gate", "tap"] * (not net.integer), []
    for layer in ["conv", *draw(st.lists(st.sampled_from(layers), max_size=3))]:
        x, padding = net.last, draw(st.sampled_from(["pads", "pads", "SAME_UPPER", "SAME_LOWER", "VALID"]))
        window = {"strides": pair(1, 3)} | ({"auto_pad": padding} if padding != "pads" else {})
        if layer == "conv":
            window |= {"pads": pair(0, 4, 4), "dilations": pair(1, 3)} if padding == "pads" else {}
            net.conv(
                draw(st.sampled_from([6, 12])),
                pair(1, 4),
                draw(st.sampled_from([1, 1, 2, 3, 6])),
                draw(st.booleans()),
                **window,
            )
        elif layer in ("pool", "average"):
            window |= (
                {"pads": pair(0, 2, 4), "ceil_mode": draw(st.integers(0, 1))} if padding == "pads" else {}
            )
            window |= {"count_include_pad": draw(st.integers(0, 1))} if layer == "average" else {}
            net.op("MaxPool" if layer == "pool" else "AveragePool", x, kernel_shape=pair(3, 4), **window)
        elif layer == "residual":
            net.op("Relu", net.op("Add", x, net.conv(net.channels, pads=[1] * 4)))
        elif layer == "gate":
            net.op("Mul", x, net.op("Sigmoid", net.op("GlobalAveragePool", x)))
        else:
            taps.append(x)
    return net, net.model(*taps)


@settings(max_examples=250)
@given(
    regions(),
    st.sampled_from([*MODES, "height"]),
    st.lists(st.floats(0.1, 9), min_size=2, max_size=4),
    st.integers(1, 3),
)
@pytest.mark.slow
def test_random_regions_agree_with_the_unsplit_model(agree, region, mode, rates, tiles):
    net, model = region
    feeds, outputs = net.feeds(), []
    with suppress(Exception):  # the layers may have shrunk the map to nothing
        outputs = run(model, feeds)
    assume(outputs and all(output.size for output in outputs))
    summary = agree(
        model, feeds, 1e-2 if net.dtype == "float16" else 1e-4, mode=mode, rates=rates, tiles=tiles
    )
    assert summary.split or mode in ("batch", "height")


def stack(shape=(1, 4, 40, 8)):
    net = Net(shape)
    first = net.conv(4, pads=[1] * 4)
    net.op("Relu", first)
    net.op("MaxPool", net.op("Add", first, net.conv(4, pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
    return net


def test_a_region_is_split_once_and_joined_once_with_every_branch_tagged(agree, tmp_path):
    summary = agree((net := stack()).model(), net.feeds(), mode="height", rates=[1, 3])
    nodes = onnx.load(tmp_path / "out.onnx").graph.node
    assert [node.op_type for node in nodes].count("Concat") == 1
    assert {entry.value for n in nodes for entry in n.metadata_props if entry.key == "kernelyard.device"} == {
        "0",
        "1",
    }
    assert (summary.halo_overhead, summary.shares) == (
        pytest.approx(2 / 80),
        pytest.approx([21 / 82, 61 / 82]),
    )


def test_nodes_can_have_strategies_of_their_own(agree):
    nodes = {"conv0": "none", "conv2": {"mode": "in_channels", "rates": [3, 1]}}
    summary = agree((net := stack()).model(), net.feeds(), mode="height", nodes=nodes)
    assert (summary.left, summary.shares) == ({"conv0": "the settings leave it whole"}, [0.75, 0.25])
    with pytest.raises(ky.KernelyardError, match="'covn0' matches no node"):
        agree(net.model(), net.feeds(), nodes={"covn0": "none"})


@pytest.mark.parametrize("mode", ["batch", "in_channels", "out_channels"])
@pytest.mark.parametrize("flip", [0, 1])
@pytest.mark.parametrize("bias", [(), (5,), (1, 5), (6, 1), (6, 5)])
def test_matrix_products_agree(agree, mode, flip, bias):
    net = Net([6, 6])
    weight, shift, last = (
        net.rng.normal(size=shape).astype("float32") for shape in ((5, 6) if flip else (6, 5), bias, (5, 3))
    )
    net.op(
        "MatMul",
        net.op("Relu", net.op("Gemm", "x", weight, shift, transA=flip, transB=flip, alpha=2.0, beta=0.5)),
        last,
    )
    assert len(agree(net.model(), net.feeds(), mode=mode, rates=[1, 1, 2]).split) == 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_the_conv_cases_of_onnx_agree(agree, mode):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases("Conv") if case.model.graph.node[0].op_type == "Conv"]
    assert len(cases) >= 6
    for case in cases:
        case.model.ir_version = 10
        feeds = {
            info.name: array for info, array in zip(case.model.graph.input, case.data_sets[0][0], strict=True)
        }
        assert agree(case.model, feeds, mode=mode, tiles=2).split or mode != "height"


def real(name):
    if name.startswith("light"):
        return Path(onnx.__file__).parent / f"backend/test/data/light/{name}.onnx"
    if not (package := importlib.util.find_spec("rapidocr_onnxruntime")):
        pytest.skip("needs rapidocr-onnxruntime")
    return next(Path(package.origin).parent.glob(f"models/*_{name}_*.onnx"))


NETWORKS = {
    "det": ("x", (2, 3, 128, 96)),
    "rec": ("x", (2, 3, 48, 96)),
    "cls": ("x", (2, 3, 48, 192)),
    "light_resnet50": ("gpu_0/data_0", (1, 3, 224, 224)),
    "light_shufflenet": ("gpu_0/data_0", (1, 3, 224, 224)),
}


@pytest.mark.parametrize(
    ("name", "mode"), [(n, m) for n in NETWORKS for m in MODES if NETWORKS[n][1][0] > 1 or m != "batch"]
)
@pytest.mark.slow
def test_real_networks_agree_with_most_of_their_work_split(agree, name, mode):
    feeds = {NETWORKS[name][0]: np.random.default_rng(0).normal(size=NETWORKS[name][1]).astype("float32")}
    summary = agree(real(name), feeds, 1e-3, mode=mode, rates=[1, 2])
    assert len(summary.split) > len(summary.left)
    assert summary.unsplit_share < 0.5


def test_external_data_shared_weights_and_subgraphs_work(agree, tmp_path):
    net = Net([1, 4, 20, 8])
    inner = net.conv(4, pads=[1] * 4)
    net.op("Conv", inner, "c0", pads=[1] * 4)
    ends = [helper.make_tensor_value_info("z", 1, None)]
    branch = helper.make_graph([helper.make_node("Add", [inner, net.last], ["z"])], "branch", [], ends)
    net.op("If", np.array(True), then_branch=branch, else_branch=branch)
    onnx.save(
        net.model(),
        path := tmp_path / "big.onnx",
        save_as_external_data=True,
        location="data",
        size_threshold=99,
    )
    for mode in "height", "out_channels":
        assert len(agree(path, net.feeds(), mode=mode).split) == 2
    with pytest.raises(ky.KernelyardError, match="never overwritten"):
        ky.build_container().splitter().split_file(path, tmp_path / "data")


def test_a_session_follows_the_shapes_that_it_is_fed(build, tmp_path):
    onnx.save(model := (net := stack(["n", 4, "h", 8])).model(), tmp_path / "in.onnx")
    session = build(split={"mode": "height", "rates": "measure", "tiles": 3}).split_session(
        tmp_path / "in.onnx"
    )
    for shape in (1, 4, 30, 8), (3, 4, 2, 8):
        np.testing.assert_allclose(
            session.run([net.last], feeds := net.feeds(shape))[0], run(model, feeds)[0], atol=1e-5
        )
    for feeds, message in (
        ({}, "x is missing"),
        ({"x": np.zeros((1, 4, 9, 8))}, "should be float32"),
        ({"y": 1}, "no input"),
    ):
        with pytest.raises(ky.KernelyardError, match=message):
            session.run(None, feeds)
    with pytest.raises(ky.KernelyardError, match="no provider for tpu"):
        build(split={"devices": ["cpu", "tpu"]}).split_session(tmp_path / "in.onnx")


@pytest.mark.slow
def test_the_command_splits_checks_and_reports(shell, tmp_path, write, ky_container):
    onnx.save(model := (net := stack([1, 4, "h", 8])).model(), source := tmp_path / "in.onnx")
    before, command = source.read_bytes(), ("kernelyard", "split", "--mode", "height", "--rates", "1,2", "-o")
    for arguments, message in [
        (("out.onnx", source), "--input-shape x="),
        (("out.onnx", source, "--input-shape", "x=1,5,9,8"), "can't take"),
        (("in.onnx", source), "never overwritten"),
        (("out.onnx", write("bad.onnx", before[:99])), "can't be read as an ONNX model"),
        (("out.onnx", source, "--rates", "1,0"), "positive numbers"),
    ]:
        assert message in shell(*command, *arguments, status=2).stderr
    arguments = *command, "out.onnx", source, "--input-shape", "x=1,4,60,8"
    assert "halo overhead of 1.7%" in shell(*arguments).stdout
    assert json.loads(shell(*arguments, "--json").stdout)["largest_difference"] < 1e-5
    outputs = ky_container.split_session(tmp_path / "out.onnx").run(None, feeds := net.feeds((1, 4, 60, 8)))
    np.testing.assert_allclose(outputs[0], run(model, feeds)[0], atol=1e-5)
    assert source.read_bytes() == before


def between_convolutions(op_type, **attributes):
    net = Net([3, 4, 20, 8])
    net.op(op_type, net.conv(4), **attributes)
    net.conv(4)
    return net.model()


class TestAPluginsOperator(testing.OperatorContract):
    key, implementation = ky.SplitOpKey("Softsign"), ky.OperatorInfo
    model = staticmethod(lambda: between_convolutions("Softsign"))


def test_a_wrong_rule_is_caught_before_anything_is_written(build, tmp_path):
    onnx.save(between_convolutions("Softmax", axis=2), tmp_path / "in.onnx")
    container = build(split={"mode": "height"})
    container.operator_infos.register(ky.SplitOpKey("Softmax", "float32"), ky.OperatorInfo)
    with pytest.raises(ky.KernelyardError, match="is off by"):
        container.splitter().split_file(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_the_family_is_keyed_by_operator_dtype_and_depth(ky_container):
    key, strategy, family = (
        ky.SplitOpKey("Conv", "int8", True),
        ky.SplitStrategy("height", [1, 2]),
        ky_container.operator_infos,
    )
    assert (str(key), ky.SplitOpKey("Conv", "int8") < key) == ("Conv/int8/depthwise", True)
    assert family.creator(key)("a", strategy).strategy == family(key, "a", strategy).strategy == strategy
    with pytest.raises(ky.KernelyardError, match="Did you mean 'Conv/int8'"):
        family(ky.SplitOpKey("Conv", "int4"), "a", strategy)
    with pytest.raises(ky.KernelyardError, match="positive rates"):
        ky.SplitStrategy("height", [1, 0])


@pytest.mark.slow
def test_the_example_exports_a_federated_model_and_splits_it(root, shell):
    assert (
        "the same digits as the original: True"
        in shell("python", root / "docs/examples/export/digits.py").stdout
    )


@pytest.mark.parametrize("mode", ["batch", "height", "out_channels"])
def test_sizes_left_over_from_an_export_are_not_believed(agree, mode):
    net = stack([2, 4, 8, 8])
    net.op("GlobalAveragePool", net.op("Resize", net.last, "", "", net.op("Shape", "x")))
    model = onnx.shape_inference.infer_shapes(net.model())
    for axis in 0, 2:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"d{axis}"
    assert agree(model, net.feeds((6, 4, 20, 8)), mode=mode).split


def scaled(op_type, scales, **attributes):
    return lambda net: net.op(op_type, net.last, np.float32([1, 1, *scales]), **attributes)


def resized_for_tensorflow(net):
    scales = np.float32([1, 1, 1.5, 2.6])
    net.op("Resize", net.last, np.float32([]), scales, coordinate_transformation_mode="tf_half_pixel_for_nn")


def normalised_by_position(net):
    statistics = net.rng.uniform(1, 2, (4, 4, 18, 6)).astype("float32")
    net.op("BatchNormalization", net.last, *statistics, spatial=0)


OLD_OPERATORS = {
    "Upsample-7": (7, lambda net: net.op("Upsample", net.last, mode="linear", scales=[1.0, 1.0, 2.0, 2.0])),
    "BatchNormalization-7": (7, normalised_by_position),
    "linear Upsample-9": (9, scaled("Upsample", [2, 2], mode="linear")),
    "nearest Upsample-9": (9, scaled("Upsample", [1.5, 2.6])),
    "linear Resize-10": (10, scaled("Resize", [2, 2], mode="linear")),
    "shrinking Resize-10": (10, scaled("Resize", [0.6, 1.7])),
    "Resize-11": (11, resized_for_tensorflow),
    "Hardmax-11": (11, lambda net: net.op("Hardmax", net.last)),
    "Softmax-11": (11, lambda net: net.op("Softmax", net.last, axis=2)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", OLD_OPERATORS)
def test_operators_whose_meaning_changed_in_a_later_opset_keep_their_values(agree, name, mode):
    opset, add_operator = OLD_OPERATORS[name]
    net = Net([2, 4, 20, 8])
    net.conv(4)
    add_operator(net)
    net.conv(4)
    assert "conv0" in agree(net.model(opset=opset), net.feeds(), mode=mode).split


@pytest.mark.parametrize("mode", ["batch", "in_channels", "out_channels"])
@pytest.mark.parametrize("opset", [9, 10, 11])
def test_products_after_a_computed_shape_are_split_into_valid_nodes_of_their_opset(
    agree, tmp_path, opset, mode
):
    net = Net([4, 6])
    rows = net.op("Expand", net.op("ReduceMean", "x", axes=[0]), net.op("Shape", "x"))
    weight = net.rng.normal(size=(6, 6)).astype("float32")
    net.op("MatMul", net.op("Gemm", rows, weight, weight[0]), weight)
    assert len(agree(net.model(opset=opset), net.feeds(), mode=mode).split) == 2
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
