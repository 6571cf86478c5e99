import json
import math
import random
import struct
import sys
import zlib
from dataclasses import replace

import pytest

from command import ROOT
from sparrowrl import Job, Rollout
from sparrowrl._payloads import job_from_bytes, job_to_bytes, rollouts_from_bytes, rollouts_to_bytes

GOLDEN = ROOT / "tests" / "golden" / "payloads-1"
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


@pytest.mark.parametrize("last", [-2.0, -5e-324, -math.pi, -1 / 3, -sys.float_info.max])
def test_logprobs_round_trip_bit_for_bit(last):
    logprobs = [-0.0, 0.0, -(2.0**-149), -1.5, last]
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


RECORD = {"prompt_tokens": 2, "completion_tokens": 1, "text": "é", "finish_reason": "stop"}
# The tokens 1, 2 and 3, then -0.5, each as four planes.
NUMBERS = bytes([1, 2, 3] + [0] * 9 + [0, 0, 0, 0xBF])


def result(records=(RECORD,), numbers=NUMBERS, width=4):
    """Written from docs/internals/protocol.md."""
    text = json.dumps({"logprob_bytes": width, "rollouts": records}).encode()
    return b"\x01" + zlib.compress(text + b"\n" + numbers)


def test_a_result_that_follows_the_protocol_is_read():
    assert rollouts_from_bytes(result([RECORD | {"added_later": 1}])) == [ROLLOUT]


def test_the_golden_files_are_read():
    assert job_from_bytes((GOLDEN / "job").read_bytes()) == replace(JOB, fields={"answer": 42})
    turns = Rollout(
        prompt_tokens=[151643, 0],
        completion_tokens=[2**31 - 1, 256, 5],
        logprobs=[-0.25, 0.0, -3.0],
        text="a\nb",
        finish_reason="length",
        loss_mask=[1, 0, 1],
        spans=[(7, 0, 2), (8, 2, 3)],
        reward=0.5,
        fields={"calls": ["add"]},
    )
    assert rollouts_from_bytes((GOLDEN / "result-fp32").read_bytes()) == [turns, ROLLOUT]
    assert rollouts_from_bytes((GOLDEN / "result-fp64").read_bytes()) == [
        replace(ROLLOUT, logprobs=[-0.1])
    ]


def test_a_token_and_its_logprob_take_six_bytes():
    draws = random.Random(1)
    prompt = [draws.randrange(150_000) for _ in range(200)]
    group = [
        replace(
            ROLLOUT,
            prompt_tokens=prompt,
            completion_tokens=[int(150_000 ** draws.random()) for _ in range(1440)],
            logprobs=struct.unpack(
                "1440f", struct.pack("1440f", *(-draws.expovariate(2) for _ in range(1440)))
            ),
            loss_mask=[1] * 1440,
        )
        for _ in range(8)
    ]
    data = rollouts_to_bytes(group)
    assert rollouts_from_bytes(data) == group
    assert len(data) < 6 * 8 * 1440


def test_a_result_above_the_limit_is_neither_written_nor_inflated():
    with pytest.raises(ValueError, match="limit of 32 MiB"):
        rollouts_to_bytes([replace(ROLLOUT, text="a" * 2**25)])
    with pytest.raises(ValueError, match="limit of 32 MiB"):
        rollouts_from_bytes(result(numbers=bytes(2**25)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no format number"),
        (b"\x02", "format 2, but this release"),
        (b"\x01\xff\xff\xff", "not a zlib stream"),
        (result()[:-3], "cut short"),
        (result() + b"x", "followed by more"),
        (b"\x01" + zlib.compress(b"\xff"), "not JSON"),
        (b"\x01" + zlib.compress(b"[" * 200_000), "not JSON"),
        (b"\x01" + zlib.compress(b"[]"), "must be an object"),
        (result([]), "non-empty list"),
        (result([3]), "must be an object"),
        (result([{"text": ""}]), "prompt_tokens must be an integer"),
        (result([RECORD | {"completion_tokens": -1}]), "completion_tokens must be an integer"),
        (result([RECORD | {"completion_tokens": 2**20}]), "call for 8388616 bytes .* not 16"),
        (result([{"prompt_tokens": 2, "completion_tokens": 1}]), "missing text, finish_reason"),
        (result([RECORD | {"spans": [[0, 0, 2]]}]), "cover 1 completion"),
        (result(width=2), "logprob_bytes must be 4 or 8"),
        (result(width=4.0), "logprob_bytes must be 4 or 8"),
        (result(numbers=NUMBERS + b"x"), "call for 16 bytes"),
        (result(numbers=NUMBERS[:-2] + b"\xc0\x7f"), "finite"),
        (result(numbers=b"\xff" * 12 + NUMBERS[12:]), "a token"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_result_is_refused(data, message):
    with pytest.raises(ValueError, match=f"malformed rollouts: .*{message}"):
        rollouts_from_bytes(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not JSON"),
        (b"[]", "no format number"),
        (b'{"format":3,"job":{}}', "format 3, but this release"),
        (b'{"format":1}', "must be an object"),
        (b'{"format":1,"job":{"prompt":"a"}}', "missing samples"),
    ],
)
def test_a_malformed_job_is_refused(data, message):
    with pytest.raises(ValueError, match=f"malformed job: .*{message}"):
        job_from_bytes(data)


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
    with pytest.raises(ValueError, match=message):
        replace(ROLLOUT, **{field: value})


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
        ("temperature", -0.1),
        ("temperature", math.inf),
    ],
)
def test_a_bad_job_field_is_refused(field, value):
    data = json.dumps({"format": 1, "job": vars(JOB) | {field: value}}).encode()
    with pytest.raises(ValueError, match=r"malformed job: .* must be"):
        job_from_bytes(data)
