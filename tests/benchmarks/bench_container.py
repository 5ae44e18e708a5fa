"""Building one small object by name, beside the registries that people use for it."""

import timeit

from harness import Row, in_turns


class Thing:
    def __init__(self, size=1):
        self.size = size


def per_call(work):
    work()
    timer = timeit.Timer(work)
    number = timer.autorange()[0] // 4
    return min(timer.repeat(9, number)) / number


def by_name(names):
    import kernelyard as ky

    family, last = ky.Family({f"thing{n}": Thing for n in range(names)}, interface=Thing), f"thing{names - 1}"
    return per_call(lambda: family(last, size=3))


def by_match():
    import kernelyard as ky

    candidates = [(ky.ParamsInfo({"x": dtype}), Thing) for dtype in ("float64", "float32")]
    family, spec = ky.MatchedSelector(ky.serves, {"thing": candidates}), ky.TensorSpec("float32")
    return per_call(lambda: family("thing", spec, size=3))


def real_kernel():
    import kernelyard as ky

    container, spec = ky.build_container(ky.Settings(optimizer="adam")), ky.TensorSpec("float32")
    return per_call(lambda: container.optimizer_kernels("adam", spec))


def whole_container():
    import kernelyard as ky

    settings = ky.load_settings("digits")
    return per_call(lambda: ky.build_container(settings))


def hydra():
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    config = OmegaConf.create({"_target_": f"{__name__}.Thing", "size": 3})
    return per_call(lambda: instantiate(config))


def mmengine():
    from mmengine import Registry

    registry = Registry("things", scope="bench")
    registry.register_module(module=Thing)
    return per_call(lambda: registry.build({"type": "Thing", "size": 3}))


def catalogue():
    import catalogue

    registry = catalogue.create("bench", "things")
    registry.register("thing", func=Thing)
    return per_call(lambda: registry.get("thing")(size=3))


def dishka():
    from dishka import Provider, Scope, make_container

    provider = Provider(scope=Scope.APP)
    provider.provide(lambda: Thing(size=3), provides=Thing, cache=False)
    container = make_container(provider)
    return per_call(lambda: container.get(Thing))


def rows(sides):
    peers = {hydra: 100, mmengine: 8, catalogue: None, dishka: None}
    few, many, matched, kernel, *theirs = in_turns(
        lambda: sides.ours(by_name, 10),
        lambda: sides.ours(by_name, 10_000),
        lambda: sides.ours(by_match),
        lambda: sides.ours(real_kernel),
        *(lambda peer=peer: sides.peer(peer) for peer in peers),
    )
    for work, ours in ("by name", few), ("by match, second candidate", matched):
        for (peer, target), figure in zip(peers.items(), theirs, strict=True):
            yield Row(work, ours, peer.__name__, figure, target)
    yield Row("`adam` by match, with its options from the settings", kernel, "mmengine", theirs[1])
    yield Row("by name among 10,000", many, "among 10", few, 0.9)
    yield Row("`build_container`", sides.ours(whole_container), "the limit", 0.02, 1)
