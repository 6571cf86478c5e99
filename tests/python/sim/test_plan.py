"""`sparrow plan`, as its user meets it. tests/c/sim/test_plan.c checks the model's figures."""

import copy
import json
import re

import pytest

from checkpoints import models, save
from command import ROOT, failure, run, run_json, write_anchor

SCENARIOS = ROOT / "examples" / "scenarios"
SMALL = {
    "format": 1,
    "steps": 2,
    "model": {"parameters": 1e9, "share_changed": 0.01},
    "trainer": {"train_seconds": 10},
    "batch": {"prompts": 2, "group": 2, "median_tokens": 500},
    "regions": [
        {
            "mbit_per_second": 100,
            "round_trip_ms": 50,
            "actors": [{"tokens_per_second": 100, "capacity": 2}],
        }
    ],
    "systems": [{"name": "a//b,}"}],
}


def changed(path, value):
    scenario = place = copy.deepcopy(SMALL)
    *parents, last = [int(key) if key.isdigit() else key for key in re.findall(r"\w+", path)]
    for key in parents:
        place = place[key]
    place[last] = value
    return scenario


@pytest.fixture
def write(tmp_path):
    def write(scenario):
        data = scenario if isinstance(scenario, bytes) else json.dumps(scenario).encode()
        (tmp_path / "run.json").write_bytes(data)
        return tmp_path / "run.json"

    return write


def systems_of(scenario):
    report = run_json("plan", scenario)
    return {each["name"]: each for each in report["systems"]}


@pytest.mark.parametrize("name", ["4b", "8b", "14b", "four-regions", "mixed", "relay"])
def test_the_papers_set_ups_rank_sparrow_between_the_ideal_and_the_paper(name):
    gaps = {n: each["gap"] for n, each in systems_of(SCENARIOS / f"paper-{name}.jsonc").items()}
    assert 0 <= gaps["sparrow"] < min(gaps.values()) + 0.001
    if name in ("8b", "four-regions"):
        assert gaps["sparrow"] < 0.01 and gaps["dense"] > 0.5


def long_tails(**batch):
    scenario = json.loads(re.sub(r"//.*", "", (SCENARIOS / "long-tails-8b.jsonc").read_text()))
    systems = [{"name": "sparrow"}, {"name": "even", "scheduler": "even"}]
    return scenario | {"steps": 60, "systems": systems, "batch": scenario["batch"] | batch}


@pytest.mark.parametrize(
    ("batch", "least"),
    [
        ({"max_lag": 1, "in_flight": True}, 0.71),
        ({"max_lag": 2}, 0.8),
        ({"max_lag": 2, "in_flight": True}, 0.9),
        ({"max_lag": 3, "mean_lag": 2, "in_flight": True}, 0.94),
    ],
)
def test_long_tails_idle_fewer_engines_than_under_an_even_split(write, batch, least):
    report = run_json("plan", write(long_tails(**batch)))
    ours, even = report["systems"]
    assert report["ideal"]["capacity_share"] >= ours["capacity_share"] > least
    assert even["capacity_share"] < least - 0.02
    # Taking the first groups to finish must not favour the short ones. The task's mean is 1,418.5.
    tokens = ours["tokens_per_second"] * ours["step_seconds"] / (64 * 8)
    assert tokens == pytest.approx(1418.5, rel=0.01)


def test_it_says_what_would_raise_the_share_of_capacity(write):
    path = write(long_tails())
    advice = {each["change"]: each["capacity_share"] for each in run_json("plan", path)["advice"]}
    assert list(advice) == ["max_lag", "in_flight"] and advice["max_lag"] > 0.8
    text = run("plan", path).stdout
    assert re.search(r"\nsparrow .* 67% ", text)
    assert re.search(r"\nOne more version of lag would help: sparrow .* at 8\d% of capacity", text)


def lone(name, steps, **bucket):
    scenario = json.loads(re.sub(r"//.*", "", (SCENARIOS / f"{name}.jsonc").read_text()))
    return scenario | {"steps": steps, "bucket": bucket}


def test_a_bucket_takes_one_delta_of_the_uplink_for_lone_actors(write):
    hub, bucket = systems_of(write(lone("lone-8b", 24))).values()
    assert hub["uplink_bytes"] == pytest.approx(8 * hub["delta_bytes"], rel=0.01)
    assert bucket["uplink_bytes"] == pytest.approx(bucket["delta_bytes"], rel=0.02)
    assert bucket["egress_bytes"] == pytest.approx(hub["egress_bytes"], rel=0.01)
    assert bucket["gap"] < 0.03 < 0.3 < hub["gap"]


def test_a_bucket_keeps_lone_spot_actors_near_the_ideal(write):
    scenario = lone("lone-spot-8b", 400) | {"systems": [{"name": "a", "bucket": True}]}
    assert 0.02 < systems_of(write(scenario))["a"]["gap"] < 0.07


def test_a_buckets_rates_and_prices_count(write):
    prices = {"usd_per_gb_read": 0.1, "usd_per_gb_written": 1, "usd_per_million_reads": 1e4}
    bucket = systems_of(write(lone("lone-8b", 24, **prices)))["bucket"]
    gigabytes, parts = bucket["delta_bytes"] / 1e9, -(-bucket["delta_bytes"] // 2**21)
    assert bucket["egress_usd"] == pytest.approx((8 * 0.1 + 1) * gigabytes, rel=0.01)
    assert bucket["bucket_usd"] == pytest.approx(8 * parts / 100, rel=0.01)
    for rate in ("write_mbit_per_second", "read_mbit_per_second"):
        slow = systems_of(write(lone("lone-8b", 24, **{rate: 10})))["bucket"]
        assert slow["bottleneck"] == "bucket"
        assert slow["step_seconds"] > 8 * slow["delta_bytes"] / 10e6


def test_a_thousand_actors_and_a_trillion_parameters(write):
    text = re.sub(r"//.*", "", (SCENARIOS / "trillion.jsonc").read_text())
    # No link makes up for this extraction, which saves the search for one.
    slow = {"systems": [{"name": "a", "extract_seconds": 1400}], "steps": 2}
    [only] = systems_of(write(json.loads(text) | slow)).values()
    assert only["delta_bytes"] == 1e12 * 0.01 * 7.1 / 8
    assert only["egress_bytes"] > 10 * only["delta_bytes"]
    assert only["step_seconds"] == pytest.approx(600 + 1400, rel=0.01)
    assert (only["bottleneck"], only["least_mbit_per_second"]) == ("extraction", None)


def test_the_docs_example_prints_what_they_show(write):
    page = (ROOT / "docs/reference/planning.md").read_text()
    scenario, output = re.findall(r"```(?:jsonc|text)\n(.*?)```", page, re.DOTALL)
    printed = run("plan", write(scenario.encode())).stdout
    number = re.compile(r"\d+(?:\.\d+)?")
    assert number.sub("", printed).split() == number.sub("", output).split()
    shown = pytest.approx(list(map(float, number.findall(output))), rel=0.02, abs=0.1)
    assert list(map(float, number.findall(printed))) == shown


@pytest.mark.parametrize(("quantize", "times_smaller"), [("fp8", 8.7), ("int8", 15)])
def test_quantizing_shrinks_only_the_projections(write, quantize, times_smaller):
    def sizes(**model):
        scenario = changed("model", SMALL["model"] | model)
        systems = systems_of(write({key: scenario[key] for key in scenario.keys() - {"systems"}}))
        return systems["dense"]["delta_bytes"], systems["sparrow"]["delta_bytes"]

    whole, delta = sizes()
    expected = 0.6 * whole, 0.2 * delta + 0.8 * delta / times_smaller
    assert sizes(quantize=quantize, quantized_share=0.8) == pytest.approx(expected, rel=1e-4)
    assumed = run_json("plan", write(changed("model.quantize", quantize)))["assumed"]
    assert assumed["quantized_share"] == 0.85


def test_what_was_assumed_is_said(write):
    assert run_json("plan", write(SMALL))["assumed"] == {"copy_seconds": 0.08, "pause_seconds": 1}
    assert run_json("plan", write(changed("trainer.copy_seconds", 2)))["assumed"] == {
        "pause_seconds": 1
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_comments_and_trailing_commas(write, encoding):
    text = json.dumps(SMALL, indent=1).replace("]\n}", '], // "é\n}').replace("\n", "\r\n")
    typed = systems_of(write(f"// a run\n{text}".encode(encoding)))
    assert list(typed) == ["a//b,}"]
    assert typed == systems_of(write(SMALL))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", 2, "is newer than this release, which reads 1"),
        ("format", None, 'is missing, or no number: write "format": 1'),
        ("step", 4, "is not a field: those here are format, model,"),
        ("steps", 10**30, "must be a whole number from 1 to 10000, not 1e+30"),
        (
            "model",
            "8B",
            "must be an object with fields from parameters, share_changed, delta, "
            "cumulative_share, quantize, quantized_share, not",
        ),
        ("model.quantize", "int4", "must be one of none, fp8, int8"),
        ("model.quantized_share", 0.5, "needs quantize to be fp8 or int8"),
        ("model.parameters", 8, "must be a number from 10000 to 1e+14, not 8"),
        ("model.share_changed", 1.2, "must be a number from 1e-06 to 1, not 1.2"),
        (
            "trainer.train_seconds",
            "40 s",
            "must be a number from 0.001 to 1000000, without quotes or",
        ),
        ("trainer.copy_seconds", 0, "must be a number from 0.001"),
        ("batch.prompts", 2.5, "must be a whole number from 1 to 16384, not 2.5"),
        ("batch.max_tokens", 400, "must be a whole number from 500"),
        ("batch.in_flight", "yes", 'must be true or false, not "yes"'),
        ("regions", [], "must be a list of 1 to 256 objects, not a list of 0"),
        ("regions[0].round_trip_ms", None, "is missing: it must be a number from 0 to 2000"),
        ("regions[0].loss", 0.1, "must be a number from 0 to 0.05"),
        ("regions[0].tcp", "reno", 'must be one of bbr, cubic, not "reno"'),
        ("regions[0].actors[0]", 8, "must be an object"),
        ("regions[0].actors[0].pause_seconds", 0, "must be a number from 0.001"),
        ("regions[0].actors[0].count", 4097, "must be a whole number from 1 to 4096"),
        ("systems[0].bucket", True, "needs the scenario's bucket"),
        ("systems[0].name", "", "must be text of 1 to 63 bytes"),
        (
            "systems[0].extract_seconds",
            0.01,
            "includes the copy: it must be at least trainer.copy_seconds",
        ),
    ],
)
def test_a_mistake_gets_the_fields_name_and_what_was_expected(write, path, value, message):
    assert f"run.json: {path} {message}" in failure("plan", write(changed(path, value)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "bad JSON at line 1"),
        (b'// one\n{"format": 1\n "steps": 2}', "bad JSON at line 3"),
        (b'{"format": 1, "format": 1}', "duplicate"),
        (b"[]", "the file must be an object"),
        (b"[" * 1000, "128 levels"),
        (b"\xff\xfe{", "save it as UTF-8"),
        pytest.param(b" " * (2**20 + 1), "1048576", id="large"),
    ],
)
def test_a_file_that_is_no_scenario_is_refused(write, data, message):
    assert message in failure("plan", write(data))


def test_too_many_actors_in_all_are_refused(write):
    scenario = changed("regions[0].actors[0].count", 3000)
    scenario["regions"] *= 2
    assert "regions[1].actors[0].count brings the actors above" in failure("plan", write(scenario))


def test_a_fleet_that_cannot_end_a_job_is_refused(write):
    actor = {"tokens_per_second": 0.01, "capacity": 1, "preemptions_per_hour": 60}
    assert "stalls even" in failure("plan", write(changed("regions[0].actors[0]", actor)))


def test_sizes_come_from_a_real_delta(write, tmp_path):
    base, stepped = models({"w": ("BF16", (400, 500))})
    files = save(tmp_path / "0.safetensors", base), save(tmp_path / "1.safetensors", stepped)
    size = run_json("diff", *files, "-o", tmp_path / "1.delta")["delta_bytes"]

    def payloads(**model):
        systems = systems_of(write(changed("systems", None) | {"model": model}))
        return systems["sparrow"]["delta_bytes"], systems["dense"]["delta_bytes"]

    assert payloads(delta="1.delta") == (size, 400_000)
    assert payloads(delta="1.delta", parameters=2e8) == (1000 * size, 400_000_000)

    write_anchor(files[0], tmp_path / "0.anchor")
    for model, message in [
        ({"delta": "0.anchor"}, "is an anchor"),
        ({"delta": "2.delta"}, "model.delta must be one step's delta"),
        ({"delta": "1.delta", "share_changed": 0.1}, "give only one"),
        ({"delta": "1.delta", "quantize": "fp8"}, "a delta is taken as it is"),
    ]:
        assert message in failure("plan", write(changed("model", model)))
