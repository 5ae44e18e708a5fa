import numpy as np
import pytest

import kernelyard as ky

NAMES = ["body.w", "head.w", "head.b", "embed[0]", "ema"]


def commit(container):
    aggregator = container.aggregator({name: np.ones(1) for name in NAMES})
    aggregator.add_all([({name: np.array([value]) for name in NAMES}, 1) for value in (2.0, 3.0, 10.0)])
    return {name: array.item() for name, array in aggregator.commit().items()}


def test_rules_change_kernels_and_options_freeze_and_mark_buffers(build):
    rules = [
        {"match": "head.*", "aggregation": "median"},
        {"match": "head.b", "optimizer": {"lr": 0.25}},
        {"match": "e*", "freeze": True},
        {"match": "ema", "buffer": True, "freeze": False},
    ]
    result = commit(build(optimizer={"kind": "sgd", "lr": 0.5}, rules=rules))
    assert result == {"body.w": 3, "head.w": 2, "head.b": 1.5, "embed[0]": 1, "ema": 5}


def test_a_rule_inherits_the_options_that_it_leaves_out(build):
    rules = [{"match": "embed[0]", "optimizer": {"maximize": True}}]
    assert commit(build(optimizer={"kind": "sgd", "lr": 0.5}, rules=rules))["embed[0]"] == -1


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{match: haed.w}", r"job.yaml:2: rules.0.match: 'haed.w' matches no tensor. Did you mean 'head.w'"),
        ("{match: '*', aggregation: {trim: 0.1}}", "rules.0.aggregation.trim: fedavg has no such option"),
        ("{match: '*', aggregation: bulyan}", "needs at least 7 updates"),
        ("{match: '*', optimizer: {lr: 1}}", "rules.0.optimizer.kind: is required"),
        ("{match: '*', frozen: true}", "Did you mean 'freeze'"),
    ],
)
def test_a_wrong_rule_is_an_error(write, rule, message):
    with pytest.raises(ky.SettingsError, match=message):
        commit(ky.build_container(ky.load_settings(write("job.yaml", f"rules:\n- {rule}"))))


def test_one_glob_for_buffers_needs_no_list_and_must_match(ky_container):
    model = {name: np.ones(1) for name in NAMES}
    assert [a.spec.role for a in ky_container.aggregator(model, buffers="em*").treatments].count(
        "buffer"
    ) == 2
    with pytest.raises(ky.KernelyardError, match="'emas' matches no tensor"):
        ky_container.aggregator(model, buffers=["emas"])
