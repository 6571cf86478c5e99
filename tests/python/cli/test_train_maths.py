"""`--reward math` pays for the final answer, and for nothing else."""

import pytest

import tiny
from sparrowrl import Group, Rollout
from sparrowrl._commands.train import maths
from sparrowrl._commands.train.maths import is_right


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("3 * 6 = <<3*6=18>>18 eggs.\n#### 18", r"3 * 6 makes \boxed{18}.", r"18 / 3 = \boxed{6}"),
        ("#### 1,250", "The answer is 1250", "The answer is 250"),
        (r"Half of $1$ is $\boxed{\frac{1}{2}}$.", r"\boxed{0.5}", r"\boxed{1}"),
        (r"\sqrt{8}", r"$2\sqrt{2}$", r"\boxed{8}"),
        ("$18.50", "It costs $18.5", "It costs $18"),
        ("1.25E+03", r"\boxed{1250}", r"\boxed{1.25}"),
        ("\N{MINUS SIGN}1\xa0250.0", r"\boxed{-1250}", r"\boxed{1250}"),
        ("\N{FULLWIDTH DIGIT SEVEN}", "7", "8"),
        (-3, r"\boxed{-3}", r"\boxed{3}"),
        (2e-05, r"\boxed{0.00002}", ""),
        ("7", r"<think>\boxed{6}?</think> It is 7", r"<think>so it is \boxed{7}"),
    ],
)
def test_maths_answers(answer, right, wrong):
    assert (is_right(right, answer), is_right(wrong, answer)) == (True, False)


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        (r"analysisIt is \boxed{84}.assistantfinalIt is 12.", "12", "84"),
        (r"<|channel|>analysis<|message|>\boxed{84}<|channel|>final<|message|>12", "12", "84"),
        (r"[THINK]\boxed{84}[/THINK]12", "12", "84"),
        ("<answer>84</answer> after 3 tries", "84", "3"),
        (r"<answer>12</answer> No: <answer> $\frac{1}{2}$ </answer>", "0.5", "12"),
        ("<answer>There are 84 apples.</answer>", "84", "8"),
        (r"\boxed{12}. Wait, no: \boxed{84}", "84", "12"),
        ("\\boxed{12}\nThat was wrong.\n**Final answer:** 84", "84", "12"),
        (r"$\boxed{12}$ or $\boxed{84}$", "12, 84", "84"),
        (r"\boxed{84} and so \boxed{1", "84", "1"),
        ("To get the answer, add 30 and 54.\n#### 84", "84", "30"),
        ("\\boxed{84}\n#### Step 3: check\nIt holds.", "84", "3"),
        (r"\boxed{9.1 \times 10^{-31}}", "9.1e-31", "1.6e-19"),
        (r"\boxed{m = 9.1 \cdot 10^{-31}}", r"9.1\times10^{-31}", "0"),
        (r"\boxed{(1, 10^{-9})}", "(1, 10^{-9})", "(1, 10^{-8})"),
        (r"\boxed{4.5 \times 10^{33} \text{ erg/s}}", r"So \boxed{4.5e33} erg/s", "4.5e32"),
        (r"\boxed{1\,200}", "1200", "201"),
        (r"\boxed{1{,}200{,}000}", "1200000", "200"),
        ("It costs 1\u202f200 euros", "1200", "200"),
        ("With 3 sides.\nAnswer: \\left( 3, \\frac{\\pi}{2} \\right)", r"(3, \frac{\pi}{2})", "3"),
        ("Answer: p - q", "p - q", "q - p"),
    ],
)
def test_only_the_final_answer_counts(completion, right, wrong):
    assert (is_right(completion, right), is_right(completion, wrong)) == (True, False)


@pytest.mark.parametrize(
    ("answer", "undone", "done"),
    [
        (94, "Let's solve it: 36 + 58 =", "36 + 58 = 94"),
        (94, "To find 36 + 58, we", "$36+58=94$"),
        (94, r"\boxed{x = 100 - 6}", r"\boxed{x_1 = 94}"),
        (94, r"\boxed{47 \times 2}", r"\boxed{94 \text{ cm}^2}"),
        (94, "$a + b = 36 + 58 = 90 + 4$", "$a + b = 36 + 58 = 94$"),
        (94, "188 / 2", "94%"),
        ("94.0", "188 / 2", "94"),
        (94, r"\boxed{\frac{188}{2}}", r"\boxed{94^\circ}"),
        (4500, r"\boxed{45 \cdot 100}", r"So $4.5 \times 10^{3}$"),
        (1024, r"\boxed{2^{10}}", "It is 1,024."),
        (120, r"\boxed{5!}", r"\boxed{5! = 120}"),
        (10, r"\boxed{\binom{5}{2}}", r"\boxed{\$10.00}"),
        (-4, r"\boxed{-\sqrt{16}}", "-4"),
        (0.75, r"\boxed{\frac12 + \frac14}", r"\boxed{\dfrac34}"),
        (1.5, r"\boxed{1 + 0.5}", r"\boxed{1\frac{1}{2}}, or \boxed{\frac{3}{2}}"),
        (r"\frac{3}{4}", "0.5 + 0.25", "3/4"),
        (-2.5, r"\boxed{-2 - \frac{1}{2}}", r"\boxed{-2\frac{1}{2}}"),
    ],
)
def test_repeating_the_question_earns_nothing(answer, undone, done):
    assert (is_right(undone, answer), is_right(done, answer)) == (False, True)


def test_an_answer_that_is_no_plain_number_may_be_given_in_any_form():
    assert is_right(r"\boxed{2^{10} - 1}", "2^{10}-1")
    assert is_right(r"\boxed{\frac{188}{2}}", r"\frac{188}{2}")
    assert is_right(r"\boxed{\sqrt{2} + 1}", r"1 + \sqrt{2}")


@pytest.mark.parametrize(
    ("prompt", "completion", "reward"),
    [
        ("Sum?<think>\n", "Maybe it is 84, but", 0),
        ("Sum?<think>\n", "Maybe 12.</think>84", 1),
        ("Sum?<think>\n\n</think>\n\n", "84", 1),
        ("Reason in <think> tags.", "84", 1),
        ("Sum?", r"<|channel|>analysis<|message|>so \boxed{84}", 0),
        ("Sum?", r"<|channel|>analysis<|message|>\boxed{84}<|channel|>final<|message|>12", 0),
        (
            "Sum?",
            r"<|channel|>analysis<|message|>\boxed{12}<|channel|>final<|message|>84<|end|>",
            1,
        ),
        ("Sum?", r"[THINK]\boxed{84}[/THINK]12", 0),
        ("Sum?[THINK]", r"\boxed{12}[/THINK]84", 1),
    ],
)
def test_thinking_is_known_by_the_prompt_and_by_special_tokens(prompt, completion, reward):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "[THINK]", "[/THINK]"], special_tokens=True)
    tokens = tokenizer.encode(completion)
    rollout = Rollout(
        prompt_tokens=tokenizer.encode(prompt),
        completion_tokens=tokens,
        logprobs=[-1.0] * len(tokens),
        text=tokenizer.decode(tokens, skip_special_tokens=True),
        finish_reason="length",
    )
    group = Group(
        index=0, prompt=prompt, fields={}, rollouts=[rollout], version=0, digest="", actor=""
    )
    assert maths.reward(lambda _: "84", tokenizer, group, rollout) == reward
