import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import tiny
from cluster import wait_for
from sparrowrl import EngineLostError, Job, Patch, Update, Version
from sparrowrl._commands.train.losses import completion_logprobs
from sparrowrl._weights import serving_tensors
from sparrowrl.engines.transformers import TransformersEngine

JOB = Job(prompt="1, 2, 3,", samples=4, max_new_tokens=6, seed=1)
EMBEDDING = "model.embed_tokens.weight"
NORM = "model.norm.weight"


@pytest.fixture
def model():
    return tiny.make_model()


@pytest.fixture
def engine(tmp_path, model):
    return tiny.make_engine(tmp_path, model)


def bits(tensor):
    return tensor.view(torch.int16)


def make_update(number=1, *, tensors=None, patches=None):
    counts = dict.fromkeys(("step", "elements", "changed", "dense_bytes", "delta_bytes"), 0)
    version = Version(number=number, digest="", **counts)
    return Update(version=version, tensors=tensors or {}, patches=patches or {}, files={})


def patch_of_norm(indices, values, number=1):
    patch = Patch(shape=(64,), indices=indices.int(), values=values)
    return make_update(number, patches={NORM: patch})


def apply(engine, update):
    engine.stage(update)
    engine.activate(update)


def samples(engine):
    return [(each.completion_tokens, each.logprobs) for each in engine.generate(JOB)]


def assert_logprobs_match(model, rollouts, temperature):
    reported = torch.tensor([each for rollout in rollouts for each in rollout.logprobs])
    expected = completion_logprobs(model, rollouts, temperature=temperature)
    torch.testing.assert_close(reported, expected, rtol=0, atol=2e-5)


def test_cudnn_attention_is_off_only_while_it_generates(engine):
    enabled, seen = torch.backends.cuda.cudnn_sdp_enabled, []
    engine._model.register_forward_pre_hook(lambda *_: seen.append(enabled()))
    assert enabled()
    engine.generate(JOB)
    assert seen == [False] * JOB.max_new_tokens
    assert enabled()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("tied", [True, False])
def test_logprobs_equal_the_trainers(tmp_path, family, tied):
    model = tiny.make_model(family, tied=tied)
    # At this temperature samples share their first tokens and part later.
    jobs = [replace(JOB, prompt=prompt, samples=12, temperature=0.12) for prompt in ("a", "1, 2,")]
    first, second = map(tiny.make_engine(tmp_path, model).generate, jobs)
    assert len(first) == len(second) == 12
    assert_logprobs_match(model, first + second, 0.12)


def test_samples_stop_one_by_one_at_any_stop_token(tmp_path, model):
    stops = range(60)
    model.generation_config.eos_token_id = list(stops)
    group = tiny.make_engine(tmp_path, model).generate(replace(JOB, samples=32))
    assert {rollout.finish_reason for rollout in group} == {"stop", "length"}
    for rollout in group:
        *body, last = rollout.completion_tokens
        assert not set(body) & set(stops)
        if rollout.finish_reason == "stop":
            assert last in stops
            assert rollout.text == tiny.make_tokenizer().decode(body)
        else:
            assert last not in stops
            assert len(rollout.completion_tokens) == JOB.max_new_tokens
    assert_logprobs_match(model, group, 1.0)


def test_tokens_are_drawn_as_often_as_the_model_says(engine, model):
    job = replace(JOB, samples=4000, max_new_tokens=1, temperature=0.15)
    group = engine.generate(job)
    logits = model(torch.tensor([group[0].prompt_tokens])).logits[0, -1].detach()
    expected = (logits / job.temperature).softmax(-1) * job.samples
    counts = torch.tensor([each.completion_tokens[0] for each in group]).bincount(minlength=257)
    assert ((counts - expected).abs() < 4 * expected.sqrt() + 3).all()


def test_samples_depend_on_the_job_alone(engine):
    alone = engine.generate(JOB)
    torch.manual_seed(99)
    other, again = engine.generate(replace(JOB, seed=2)), engine.generate(JOB)
    assert again == alone != other
    assert len({each.completion_tokens for each in alone}) == JOB.samples


def test_chat_messages_go_through_the_template(engine):
    group = engine.generate(replace(JOB, prompt=[{"role": "user", "content": "Hi"}]))
    assert tiny.make_tokenizer().decode(list(group[0].prompt_tokens)) == "user: Hi\nassistant:"


def test_chat_messages_need_a_template(tmp_path, model):
    (tiny.write_side_files(tmp_path, model) / "chat_template.jinja").unlink()
    engine = TransformersEngine(tmp_path)
    for each in serving_tensors(model):
        engine._write_tensor(each.name, each.cast())
    with pytest.raises(ValueError, match="no chat template"):
        engine.generate(replace(JOB, prompt=[{"role": "user", "content": "Hi"}]))


def test_the_context_bounds_a_job(tmp_path):
    engine = tiny.make_engine(tmp_path, tiny.make_model("gpt2"))
    group = engine.generate(replace(JOB, prompt="a" * (tiny.CONTEXT - 2)))
    assert max(len(rollout.completion_tokens) for rollout in group) == 2
    with pytest.raises(ValueError, match="leaves no room"):
        engine.generate(replace(JOB, prompt="a" * tiny.CONTEXT))
    with pytest.raises(ValueError, match="no tokens"):
        engine.generate(replace(JOB, prompt=""))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_patches_equal_a_cold_load(tmp_path, family):
    model = tiny.make_model(family)
    patched = tiny.make_engine(tmp_path, model)
    before = samples(patched)
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        patches = {}
        for each in serving_tensors(model):
            old = each.cast()
            each.tensor.add_(torch.randn(old.shape, generator=generator), alpha=1e-5)
            new = each.cast().flatten()
            indices = (bits(new) != bits(old).flatten()).nonzero()[:, 0]
            patches[each.name] = Patch(shape=old.shape, indices=indices.int(), values=new[indices])
        apply(patched, make_update(patches=patches))

    assert samples(patched) == samples(tiny.make_engine(tmp_path, model)) != before
    held = dict(patched._read_tensors())
    for each in serving_tensors(model):
        assert torch.equal(bits(held.pop(each.name)), bits(each.cast()))
    assert not held


def test_every_bf16_pattern_reads_back(engine, model):
    shape = model.get_input_embeddings().weight.shape
    for start in range(0, 2**16, shape.numel()):
        patterns = torch.arange(start, start + shape.numel()).short().view(shape)
        engine._write_tensor(EMBEDDING, patterns.view(torch.bfloat16))
        assert torch.equal(bits(dict(engine._read_tensors())[EMBEDDING]), patterns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tensor_is_copied_in_and_reads_back_in_its_own_dtype(engine, dtype):
    expected = torch.linspace(0.1, 1, 64).to(dtype)
    borrowed = expected.clone()
    engine._write_tensor(NORM, borrowed)
    borrowed.zero_()
    torch.testing.assert_close(dict(engine._read_tensors())[NORM], expected, rtol=0, atol=0)


def test_reading_notices_damage_that_rounding_would_hide(engine):
    engine._model.model.norm.weight[5] += 1e-6
    with pytest.raises(ValueError, match=f"{NORM} holds values that are not exactly"):
        dict(engine._read_tensors())


def test_a_tied_head_may_be_written_too(engine, model):
    before = engine.generate(JOB)
    engine._write_tensor("lm_head.weight", model.lm_head.weight.bfloat16())
    assert engine.generate(JOB) == before


def test_unwritten_and_unknown_tensors_are_listed(tmp_path):
    model = tiny.make_model(tied=False)
    engine = TransformersEngine(tiny.write_side_files(tmp_path, model))
    for each in serving_tensors(model):
        if each.name not in (NORM, "lm_head.weight"):
            engine._write_tensor(each.name, each.cast())
    for use in (lambda: engine.generate(JOB), lambda: dict(engine._read_tensors())):
        with pytest.raises(ValueError, match=f"never written: {NORM}, lm_head.weight$"):
            use()
    with pytest.raises(ValueError, match=f"named module.{NORM}; it still needs {NORM}"):
        engine._write_tensor(f"module.{NORM}", torch.ones(64))
    with pytest.raises(ValueError, match="cannot patch"):
        engine.stage(patch_of_norm(torch.tensor([0]), torch.ones(1)))


def test_a_bad_write_changes_nothing(engine):
    before = engine.generate(JOB)
    two = torch.zeros(2, dtype=torch.bfloat16)
    for indices, values, message in [
        (torch.tensor([0, 64]), two, "outside its 64"),
        (torch.tensor([0, -1]), two, "outside its 64"),
        (torch.tensor([0]), two, "one value for each"),
        (torch.tensor([0, 1]), two.float(), "not torch.float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.stage(patch_of_norm(indices, values))
    for tensor, message in [
        (torch.zeros(1), "has shape"),
        (torch.zeros(64).long(), "cannot take"),
        (torch.zeros(64).double(), "cannot hold exactly"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine._write_tensor(NORM, tensor)
    assert engine.generate(JOB) == before


def test_nan_weights_are_an_error_not_a_sample(engine):
    engine._write_tensor(NORM, torch.full([64], torch.nan))
    with pytest.raises(ValueError, match="logits are not finite"):
        engine.generate(JOB)


def test_a_folder_needs_a_config(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no config"):
        TransformersEngine(tmp_path / "absent")


def test_a_model_with_its_own_code_is_refused(tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "homemade.py").write_text("raise AssertionError('this must never run')")
    with pytest.raises(ValueError, match="custom code"):
        TransformersEngine(tmp_path)


def test_a_config_cannot_choose_kernels_to_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    path = tiny.write_side_files(tmp_path, tiny.make_model("qwen3_moe")) / "config.json"
    named = dict.fromkeys(("attn_implementation", "experts_implementation"), "nobody/no-kernel")
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    config = TransformersEngine(tmp_path)._model.config
    assert "/" not in config._attn_implementation + config._experts_implementation


def test_a_prompt_may_be_token_ids(engine):
    by_text = engine.generate(JOB)
    assert engine.generate(replace(JOB, prompt=by_text[0].prompt_tokens)) == by_text
    with pytest.raises(ValueError, match="token 257 is not among the model's 257"):
        engine.generate(replace(JOB, prompt=[1, 257]))


def test_staging_changes_nothing_and_a_newer_update_replaces_it(engine):
    before = samples(engine)
    engine.stage(patch_of_norm(torch.arange(32), torch.zeros(32).bfloat16()))
    assert samples(engine) == before
    borrowed = torch.tensor([3.0]).bfloat16()
    newer = patch_of_norm(torch.tensor([63]), borrowed, 2)
    engine.stage(newer)
    borrowed.zero_()
    engine.activate(newer)
    assert dict(engine._read_tensors())[NORM].tolist() == [1] * 63 + [3]


def test_in_flight_each_token_names_the_version_that_made_it(engine):
    apply(engine, make_update(4))
    # With no final norm every token is as likely as any other.
    flat = patch_of_norm(torch.arange(64), torch.zeros(64).bfloat16(), 5)
    engine.stage(flat)
    switch, passes = threading.Thread(target=engine.activate, args=[flat]), []

    def switch_in_the_third_pass(*_):
        passes.append(None)
        if len(passes) == 3:
            switch.start()
            wait_for(engine._next_in_line.locked, "the activation to queue")

    engine._model.register_forward_hook(switch_in_the_third_pass)
    for rollout in engine.generate(JOB):
        assert rollout.spans == ((4, 0, 3), (5, 3, 6))
        uniform = [each == pytest.approx(-math.log(257)) for each in rollout.logprobs]
        assert uniform == [False] * 3 + [True] * 3


def test_closing_ends_a_job_under_way(engine):
    with ThreadPoolExecutor(1) as pool:

        def close_meanwhile(*_):
            pool.submit(engine.close)
            wait_for(engine._next_in_line.locked, "the closing to queue")

        engine._model.register_forward_hook(close_meanwhile)
        with pytest.raises(EngineLostError, match="closed"):
            engine.generate(JOB)
