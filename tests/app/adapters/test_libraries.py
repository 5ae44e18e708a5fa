"""Checkpoints that the real libraries wrote go in, and the real libraries read what comes out."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
from click.testing import CliRunner

import kernelyard as ky
from kernelyard.app.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def libraries(monkeypatch, tmp_path):
    """They are imported late, since that takes seconds and most runs leave these tests out."""
    global torch, transformers, peft, safetensors
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    torch, transformers, peft = map(pytest.importorskip, ["torch", "transformers", "peft"])
    safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture
def job(monkeypatch, write):
    """Writes job.yaml for a task whose every `fit` adds 1 to each trainable weight."""

    def job(make, model=None, only_trainable=False, **sections):
        class Adds(ky.TorchTask):
            trainable_only = only_trainable

            def module(self):
                return make()

            def fit(self, module, plan, share):
                add(module, 1)
                return 1

        tasks = ModuleType("checkpoint_tasks")
        tasks.Adds = Adds
        monkeypatch.setitem(sys.modules, tasks.__name__, tasks)
        section = {"task": "checkpoint_tasks:Adds", "model": model, "iterations": 2, "state_dir": "state"}
        write("job.yaml", json.dumps({"job": section, "rounds": {"clients": 2}, **sections}))
        return Adds()

    return job


def add(module, amount):
    for weight in module.parameters():
        weight.data += amount * weight.requires_grad
    return module


def kernelyard(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def assert_same(module, wanted):
    torch.testing.assert_close(module.state_dict(), wanted.state_dict())


def tied():
    module = torch.nn.Sequential(torch.nn.Embedding(6, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 6))
    module[2].weight = module[0].weight
    return module


def tied_the_other_way():
    module = torch.nn.ModuleDict([("tokens", torch.nn.Embedding(6, 3)), ("head", torch.nn.Linear(3, 6))])
    module["head"].weight = module["tokens"].weight
    return module


def gpt(**changes):
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 11, "n_positions": 8}
    config = transformers.GPT2Config(**sizes | changes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=4, patch_size=2))


def mixtral():
    config = transformers.MixtralConfig(**SMALL, vocab_size=11, num_key_value_heads=2, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def bert():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL, vocab_size=11))


def lora():
    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2, use_dora=True))


def prompted():
    return peft.get_peft_model(bert(), peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))


SAVERS = {
    "save_model.safetensors": lambda module, path: safetensors.save_model(module, path),
    "plain.pt": lambda module, path: torch.save(module.state_dict(), path),
    "legacy.bin": lambda module, path: torch.save(
        module.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "wrapped.pth": lambda module, path: torch.save(
        {"epoch": 3, "optimizer": {}, "state_dict": module.state_dict(prefix="module._orig_mod.")}, path
    ),
    "compiled.pth.tar": lambda module, path: torch.save(module.state_dict(prefix="_orig_mod.module."), path),
    "lightning.ckpt": lambda module, path: torch.save(
        {"state_dict": module.state_dict(prefix="net.") | {"loss.weight": torch.ones(2)}, "epoch": 1}, path
    ),
}


@pytest.mark.parametrize("make", [tied, tied_the_other_way])
@pytest.mark.parametrize("name", SAVERS)
def test_tied_weights_train_and_come_back_for_a_strict_load(job, make, name):
    SAVERS[name](start := make(), name)
    job(make, name, optimizer={"kind": "sgd", "lr": 1})
    kernelyard("run", "job.yaml")
    kernelyard("export", "job.yaml", "out.safetensors")
    (loaded := make()).load_state_dict(safetensors.load_file("out.safetensors"), strict=True)
    assert_same(loaded, add(start, 2))


def test_a_trainers_prefix_hides_no_misfit(job):
    state = (start := gpt()).state_dict(prefix="net.")
    job(gpt, "start.ckpt")
    for more, message in [
        (start.state_dict(prefix="ema."), "both 'ema.' and 'net.' hold the module's tensors"),
        (gpt(n_layer=3).state_dict(prefix="net."), "has no tensor 'net.transformer.h.2."),
    ]:
        torch.save({"state_dict": state | more}, "start.ckpt")
        assert message in kernelyard("check", "job.yaml", status=2)
    torch.save({"state_dict": state}, "start.ckpt")
    kernelyard("check", "job.yaml")


@pytest.mark.parametrize("make", [gpt, vit, mixtral])
def test_a_sharded_folder_trains_and_from_pretrained_loads_the_export(job, make, write, tmp_path):
    (start := make()).save_pretrained("start", max_shard_size="1KB")
    write("start/tokenizer.json", "{}")
    write("start/secret.txt", "not for export")
    job(make, "start")
    kernelyard("check", "job.yaml", *map(str, sorted((tmp_path / "start").glob("model-*.safetensors"))))
    kernelyard("run", "job.yaml")
    kernelyard("export", "job.yaml", "out")
    loaded, report = type(start).from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded, add(start, 2))
    assert [(tmp_path / "out" / name).exists() for name in ("tokenizer.json", "secret.txt")] == [True, False]


def test_an_old_checkpoint_in_another_dtype_is_taken_as_transformers_takes_it(job):
    (start := gpt().half()).save_pretrained("start")
    tensors = start.transformer.state_dict() | {
        "h.0.attn.bias": torch.ones(1, 1, 8, 8),
        "other_head.weight": torch.ones(1),
    }
    safetensors.save_file(tensors, "start/model.safetensors")
    job(gpt, "start")
    kernelyard("run", "job.yaml")
    kernelyard("export", "job.yaml", "out")
    kernelyard("export", "state", "without-the-task")
    for folder in "out", "without-the-task":
        assert_same(transformers.AutoModelForCausalLM.from_pretrained(folder), add(start.float(), 2))
        add(start, -2)


@pytest.mark.parametrize("make", [lora, prompted])
@pytest.mark.parametrize("from_an_adapter", [True, False])
def test_peft_loads_the_export_of_a_classifier(job, make, from_an_adapter):
    start = add(make(), 0.5)
    start.save_pretrained("start")
    task = job(make, "start" if from_an_adapter else None, only_trainable=True)
    kernelyard("run", "job.yaml")
    kernelyard("export", "job.yaml", "out")
    commit = ky.build_container(ky.load_settings("job.yaml")).state_store().latest().model
    wanted = add(start, 2)
    if from_an_adapter:
        peft.set_peft_model_state_dict(
            task.adapter.module, safetensors.load_file("state/commits/000002/model.safetensors")
        )
        assert_same(task.adapter.module, wanted)
    else:
        wanted.load_state_dict(task.adapter.state_dict(commit))
    assert_same(peft.PeftModel.from_pretrained(bert(), "out"), wanted)


@pytest.mark.parametrize("make", [gpt, lora, tied_the_other_way])
def test_sites_train_a_checkpoint_that_a_server_with_no_task_holds(job, make, listen, build):
    start = add(make(), 0.5)
    if make is tied_the_other_way:
        safetensors.save_model(start, path := "start.safetensors")
    else:
        start.save_pretrained(path := "start")
    if make is gpt:
        tensors = start.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}
        safetensors.save_file(tensors, "start/model.safetensors")
    container = build(job={"model": path, "state_dir": "state", "iterations": 2}, rounds={"clients": 2})
    with container.service() as service, ThreadPoolExecutor() as pool:
        url = listen(service, lifespan="off")
        adapters = {name: ky.TorchModel(make(), trainable_only=make is lora) for name in "ab"}
        runs = [
            pool.submit(
                ky.Client(url, token=service.tokens.issue(name)).run,
                adapter.trainer(lambda module, plan: len([add(module, 1)])),
            )
            for name, adapter in adapters.items()
        ]
        assert [sorted(run.result(200)) for run in runs] == [sorted(service.model)] * 2
        kernelyard("export", "state", "out")
    if make is tied_the_other_way:
        (loaded := make()).load_state_dict(safetensors.load_file("out/model.safetensors"), strict=True)
    else:
        loaded = type(start).from_pretrained(*([bert()] if make is lora else []), "out")
    assert_same(loaded, add(start, 2))


@pytest.mark.parametrize("make", [vit, lora])
def test_a_site_joins_a_server_that_has_fitted_the_checkpoint(job, make, listen):
    (start := add(make(), 0.5)).save_pretrained("start")
    job(make, "start", only_trainable=make is lora, rounds={"clients": 1})
    with ky.build_container(ky.load_settings("job.yaml")).service() as service:
        url = listen(service, lifespan="off")
        kernelyard("join", url, "job.yaml", "--token", service.tokens.issue("a"))
    kernelyard("export", "job.yaml", "out.safetensors")
    (loaded := make()).load_state_dict(safetensors.load_file("out.safetensors"), strict=True)
    assert_same(loaded, add(start, 2))


def test_a_leftover_has_a_gradient_of_zero():
    module = torch.nn.Linear(1, 1, bias=False)
    module.register_buffer("mask", torch.ones(1), persistent=False)
    train = ky.TorchModel(module).trainer(lambda module, plan: module(torch.full([1], 3.0)).backward() or 1)
    model = {"module.weight": torch.ones(1, 1).numpy(), "module.mask": torch.ones(1).numpy()}
    plan = ky.Plan()
    plan.gradients = True
    update = train(model, plan)
    assert {name: array.item() for name, array in update.model.items()} == {
        "module.weight": 3,
        "module.mask": 0,
    }


def untied():
    return gpt(tie_word_embeddings=False)


@pytest.mark.parametrize(
    ("saved", "make", "message"),
    [
        (lambda: gpt(n_layer=3), gpt, "has no tensor 'transformer.h.2."),
        (lambda: gpt(n_layer=1), gpt, "tensor 'transformer.h.1.ln_1.weight' is missing, and 11 more"),
        (lambda: gpt(vocab_size=12), gpt, "'transformer.wte.weight' has shape (12, 8), not (11, 8)"),
        (untied, gpt, "differ, and the module ties them"),
        (lora, lora, "set trainable_only"),
    ],
)
def test_check_names_a_true_misfit(job, saved, make, message):
    saved().save_pretrained("start")
    job(make)
    said = kernelyard("check", "job.yaml", "start", status=2)
    assert "start doesn't fit the task Adds" in said
    assert message in said


def test_frozen_weights_in_a_checkpoint_are_never_silently_ignored(job):
    def partly_frozen():
        module = tied()
        module[0].weight.requires_grad_(False)
        return module

    task = job(partly_frozen, only_trainable=True)
    torch.save(task.adapter.module.state_dict(), "same.pt")
    torch.save(tied().state_dict(), "other.pt")
    kernelyard("check", "job.yaml", "same.pt")
    assert "'0.weight' isn't federated, and differs" in kernelyard("check", "job.yaml", "other.pt", status=2)


def test_an_adapter_is_not_exported_without_a_weight_that_was_trained(job, tmp_path):
    def thawed():
        module = lora()
        module.base_model.model.bert.pooler.requires_grad_(True)
        return module

    job(thawed, only_trainable=True)
    kernelyard("run", "job.yaml")
    assert "pooler.dense.weight' is trained" in kernelyard("export", "job.yaml", "out", status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.yaml", "state"]


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"w": Payload()}, "reading it would run"),
        (tied, "reading it would run torch.nn"),
        (lambda: torch.ones(2), "holds a Tensor"),
        (lambda: {"model": {"w": torch.ones(1)}, "net": {"w": torch.ones(1)}}, "which of 'model', 'net'"),
        (lambda: {"w": torch.ones(1).expand(1 << 40)}, "would expand to"),
        (lambda: {"w": torch.ones(2).to_sparse()}, "is sparse"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex64)}, "'w' is complex64"),
    ],
)
def test_a_pickle_that_holds_anything_but_weights_is_refused(content, message, tmp_path):
    torch.save(content(), "model.pt")
    assert message in kernelyard("check", "model.pt", status=2)
    assert not (tmp_path / "ran").exists()


def test_a_pytorch_file_that_was_zipped_again_keeps_its_values(build):
    from zipfile import ZIP_DEFLATED, ZipFile

    weight = torch.arange(600.0).reshape(20, 30).T.bfloat16()
    torch.save({"w": weight}, "plain.pt")
    with ZipFile("plain.pt") as plain, ZipFile("zipped.pt", "w", ZIP_DEFLATED) as zipped:
        for name in plain.namelist():
            zipped.writestr(name, plain.read(name))
    for name in "plain.pt", "zipped.pt":
        assert build(job={"model": name}).first_model()["w"].astype(float).tolist() == weight.tolist()
