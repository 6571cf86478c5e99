from itertools import islice

import pytest

import tiny
from sparrowrl._commands.demo import task


def first_jobs(count, seed=0):
    return list(islice(task.jobs(samples=8, seed=seed), count))


def test_the_stream_follows_its_seed_and_each_job_has_its_own():
    assert first_jobs(50) == first_jobs(50) != first_jobs(50, seed=1)
    assert len({job.seed for job in first_jobs(50)}) == 50


def test_every_job_can_earn_full_reward_at_one_token_a_character():
    for job in first_jobs(500):
        first, second, third = (int(term) for term in job.prompt.split(",")[:3])
        answer = f" {third + second - first}, {third + 2 * (second - first)},"
        assert len(answer) <= job.max_new_tokens
        assert task.reward(job.prompt, answer) == 1


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (" 10, 12", 1),
        (" 10, 12 and so on", 1),
        (" 10, 13,", 0.55),
        (" 10, 120", 0.55),
        (" 10 or", 0.45 + 0.1 * 4 / 6),
        (" 9, 12,", 0.1),
        (" 100, 12", 0.1),
        ("1012", 0.1),
        ("ten", 0),
        ("", 0),
    ],
)
def test_reward(completion, expected):
    assert task.reward("4, 6, 8,", completion) == pytest.approx(expected)


def test_a_foreign_prompt_is_refused():
    with pytest.raises(ValueError, match="not a prompt of the counting task"):
        task.reward("Name a colour.", "red")


def test_a_random_model_gets_advantages_in_most_groups(tmp_path):
    jobs = first_jobs(10)
    groups = list(map(tiny.make_engine(tmp_path, tiny.make_model()).generate, jobs))
    mixed = [
        len({task.reward(job.prompt, rollout.text) for rollout in group}) > 1
        for job, group in zip(jobs, groups, strict=True)
    ]
    assert sum(mixed) >= 8
