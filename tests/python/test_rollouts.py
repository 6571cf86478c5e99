import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sparrowrl import rollouts
from sparrowrl.rollouts import (
    Job,
    Rollout,
    job_from_bytes,
    job_to_bytes,
    rollouts_from_bytes,
    rollouts_to_bytes,
)

JOB = Job(prompt="naïve 🐦\n", samples=8, max_new_tokens=16, temperature=0.7, seed=2**63 - 1)
ROLLOUT = Rollout(
    prompt_tokens=[1, 2], completion_tokens=[3], logprobs=[-0.5], text="é", finish_reason="stop"
)


@pytest.mark.parametrize(
    "prompt", [JOB.prompt, [{"role": "user", "content": "Hi", "n": [1]}], [0, 5]]
)
def test_a_job_round_trips(prompt):
    job = replace(JOB, prompt=prompt, fields={"answer": (1, {"é": None}), "hard": True})
    assert job_from_bytes(job_to_bytes(job)) == job


def test_a_rollout_of_two_turns_round_trips():
    rollout = replace(
        ROLLOUT,
        completion_tokens=[3, 4, 5],
        logprobs=[-0.5, 0, -1.0],
        loss_mask=[True, False, True],
        spans=[(7, 0, 2), (8, 2, 3)],
        reward=0.5,
        fields={"calls": ["add"]},
    )
    [decoded] = rollouts_from_bytes(rollouts_to_bytes([rollout]))
    assert decoded == rollout
    assert (decoded.loss_mask, decoded.spans[1].version) == ((1, 0, 1), 8)


def test_fields_that_json_cannot_carry_are_named():
    endless = []
    endless.append(endless)
    for fields, message in [
        ({"a": {"b": b"bytes"}}, r"fields\['a'\]\['b'\] must be JSON data"),
        ({1: 2}, "keys of fields must be text"),
        ({"a": endless}, "nested at most 32 deep"),
    ]:
        with pytest.raises(ValueError, match=message):
            replace(JOB, fields=fields)


def test_logprobs_round_trip_bit_for_bit():
    logprobs = [-0.0, -5e-324, -math.pi, -1 / 3, -sys.float_info.max]
    group = [replace(ROLLOUT, completion_tokens=[7] * 5, logprobs=logprobs), ROLLOUT]
    decoded = rollouts_from_bytes(rollouts_to_bytes(group))
    assert decoded == group
    assert [each.hex() for each in decoded[0].logprobs] == [each.hex() for each in logprobs]


def test_format_1_is_read_and_unknown_fields_are_ignored():
    data = (
        b'{"format":1,"job":{"prompt":"a","samples":2,"max_new_tokens":3,"seed":4,'
        b'"temperature":0.5,"added_later":true}}'
    )
    assert job_from_bytes(data) == Job(
        prompt="a", samples=2, max_new_tokens=3, seed=4, temperature=0.5
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not JSON"),
        (b"\xff\xff\xff", "not JSON"),
        (rollouts_to_bytes([ROLLOUT])[:-3], "not JSON"),
        pytest.param(b"[" * 200_000, "not JSON", id="deep"),
        (b"[]", "no format number"),
        (b'{"format":2,"rollouts":[]}', "format 2, but this release"),
        (job_to_bytes(JOB), "missing rollouts"),
        (b'{"format":1,"rollouts":[]}', "non-empty list"),
        (b'{"format":1,"rollouts":[3]}', "must be an object"),
        (b'{"format":1,"rollouts":[{"text":""}]}', "missing prompt_tokens, completion_tokens"),
    ],
)
def test_malformed_bytes_are_refused(data, message):
    with pytest.raises(ValueError, match=f"malformed rollouts: .*{message}"):
        rollouts_from_bytes(data)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("logprobs", [math.nan], "finite"),
        ("logprobs", [-math.inf], "finite"),
        ("logprobs", [-(10**400)], "finite"),
        ("logprobs", [0.1], "at most 0"),
        ("logprobs", [None], "a logprob"),
        ("logprobs", [-1.0, -1.0], "2 logprobs for 1"),
        ("completion_tokens", [-1], "a token"),
        ("completion_tokens", [True], "a token"),
        ("prompt_tokens", [1.0], "a token"),
        ("prompt_tokens", "12", "non-empty list"),
        ("loss_mask", [1, 1], "for each of 1"),
        ("loss_mask", [2], "a 0 or 1"),
        ("loss_mask", [[1]], "a 0 or 1"),
        ("spans", [[0, 0, 2]], "cover 1 completion"),
        ("spans", [[0, 1, 1]], "cover 1 completion"),
        ("spans", [[0, 0]], "cover 1 completion"),
        ("spans", [[-1, 0, 1]], "cover 1 completion"),
        ("reward", math.nan, "a finite number"),
        ("fields", [], "a mapping"),
        ("text", "\ud800", "valid Unicode"),
        ("finish_reason", ["stop"], "stop or length"),
    ],
)
def test_a_bad_rollout_field_is_named(field, value, message):
    data = json.dumps({"format": 1, "rollouts": [vars(ROLLOUT) | {field: value}]}).encode()
    with pytest.raises(ValueError, match=message):
        rollouts_from_bytes(data)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", 3),
        ("prompt", []),
        ("prompt", [{"role": "user"}]),
        ("prompt", [1, "a"]),
        ("fields", {"a": math.nan}),
        ("samples", 0),
        ("max_new_tokens", "8"),
        ("seed", -1),
        ("temperature", 0),
        ("temperature", math.inf),
    ],
)
def test_a_bad_job_field_is_refused(field, value):
    data = json.dumps({"format": 1, "job": vars(JOB) | {field: value}}).encode()
    with pytest.raises(ValueError, match=r"malformed job: .* must be"):
        job_from_bytes(data)


def test_rollouts_and_the_engine_protocol_import_without_torch():
    code = "import sys; sys.modules['torch'] = None; import sparrowrl.rollouts, sparrowrl.engines"
    subprocess.run([sys.executable, "-c", code], cwd=Path(rollouts.__file__).parents[1], check=True)
