"""Prompt files as people save them."""

import csv
import datetime
import gzip
import io
import json
from itertools import islice

import datasets
import pandas
import pytest

from sparrowrl import InvalidError
from sparrowrl._commands.train.prompts import ANSWER_COLUMNS, Prompts

ROWS = [
    {"prompt": 'Café, "au lait";\nhow much?', "answer": "007"},
    {"prompt": "2024-01-01", "answer": "NA"},
]
CHAT = [{"role": "user", "content": "What's 2 + 2?"}]
REPLY = {"role": "assistant", "content": "4"}


def as_csv(delimiter=",", header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def as_lines(rows=ROWS, end="\n", **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + end for row in rows)


def load(folder, name, contents, **options):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return Prompts(str(folder / name), **options)


FILES = {
    "plain.jsonl": as_lines(),
    "windows.jsonl": as_lines(end="\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": as_lines().encode("utf-16"),
    "jq.jsonl": as_lines(indent=2),
    "lines.json": as_lines(),
    "no-suffix": as_lines(),
    "packed.jsonl.gz": gzip.compress(as_lines().encode(), mtime=0),
    "array.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "lists.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list")),
    **{
        f"pandas-{orient}.json": pandas.DataFrame(ROWS).to_json(orient=orient)
        for orient in ("columns", "index", "split")
    },
    "pandas.csv": pandas.DataFrame(ROWS).to_csv(),
    "excel.csv": as_csv().encode("utf-8-sig"),
    "old-excel.csv": ("sep=;\r\n" + as_csv(";") + ";\r\n").encode("cp1252"),
    "unicode.txt": as_csv("\t").encode("utf-16"),
    "titled.CSV": "My prompts, week 1,\n\n" + as_csv(header=("Question ", " answer")),
    "joined.csv": "prompt,answer\n" + as_csv(),
    "set [1].parquet": pandas.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert load(tmp_path, name, FILES[name]).rows == ROWS


@pytest.mark.parametrize(
    ("name", "contents", "prompts"),
    [
        ("one-column.csv", 'prompt\n1, 2, 3,\n"4, 5"\n', ["1, 2, 3,", "4, 5"]),
        ("typed.csv", 'id, prompt\n1, "4, 5"\n2, six\n', ["4, 5", "six"]),
        ("texts.json", '["a", "b"]', ["a", "b"]),
        ("separator.jsonl", '{"prompt": "a\u2028b"}', ["a\u2028b"]),
        ("chat.jsonl", as_lines([{"prompt": CHAT}]), [CHAT]),
        ("chat.csv", pandas.DataFrame({"prompt": [CHAT]}).to_csv(), [CHAT]),
    ],
)
def test_prompts_stay_as_written(tmp_path, name, contents, prompts):
    assert [row["prompt"] for row in load(tmp_path, name, contents).rows] == prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_symbols_survive_and_only_what_is_not_unicode_gets_a_warning(tmp_path, caplog, encoding):
    texts = ["What is ½ + ¼?", "Add £5 to £7", "Is 20 °C ± 2 warm?", "Python's # coding: cp1252"]
    contents = "\r\n".join(["prompt", *texts]).encode(encoding)
    assert [row["prompt"] for row in load(tmp_path, "a.csv", contents).rows] == texts
    assert ("reading it as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("rows", [1, 2000])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(("√{} = ?", encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("∑ ≤ {} ★😀", "utf-8"),
        ("£5 + £3 {}?", "cp1252"),
        ("½ + ¼ {}", "cp1252"),
    ],
)
def test_rows_that_are_mostly_symbols_are_not_garbled(tmp_path, text, encoding, rows):
    texts = [text.format(number) for number in range(rows)]
    contents = "\n".join(["prompt", *texts]).encode(encoding)
    assert [row["prompt"] for row in load(tmp_path, "a.csv", contents).rows] == texts


def test_parquet_types_become_json(tmp_path):
    named = [CHAT[0] | {"name": "tester"}]
    columns = {"prompt": [CHAT, named], "day": [datetime.date(2026, 1, 2), None], "n": [1.5, None]}
    assert load(tmp_path, "a.parquet", pandas.DataFrame(columns).to_parquet()).rows == [
        {"prompt": CHAT, "day": "2026-01-02", "n": 1.5},
        {"prompt": named, "day": None, "n": None},
    ]


@pytest.mark.parametrize(
    ("name", "contents", "complaint"),
    [
        ("a.jsonl", "", "has no prompts"),
        ("a.csv", "prompt,answer\n", "has no prompts"),
        ("a.jsonl", as_lines() + '{"prompt": "cut', "Unterminated string .* line 3"),
        ("a.jsonl", as_lines() + '\n{"answer": 1}', "line 4: prompt must be text or chat"),
        ("a.jsonl", as_lines() + '{"prompt": "a"}', "line 3: answer must be text or a number"),
        ("a.jsonl", '{"text": "a"}', r"name one of \['text'\] with --prompt-column"),
        ("a.jsonl", '{"prompt": "a", "gold": 1}', r"name one of \['gold'\] with --answer-column"),
        ("a.jsonl", as_lines([{"prompt": [{"role": "assistant"}], "answer": 1}]), "reply"),
        ("a.json", "[" * 100_000, "recursion"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.csv", "prompt,answer\n1, 2,3\n", "line 2: 3 cells, but the header has 2"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: unexpected end of data"),
        ("a.csv", "2+2,4\n", "no column prompt or question or problem or messages: add a header"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "repeats a name"),
        ("a.csv", "prompt,answer\n1 + 1 будет два или три?,два\n".encode("cp1251"), "as UTF-8"),
        ("a.csv", "prompt,answer\n二加二等于几,4\n求方程的根,5\n".encode("gbk"), "as UTF-8"),
        ("a.csv", "prompt,answer\na,1\n".encode("utf-16-le"), "NUL bytes"),
        ("a.csv", "text,kind\nWhat is 2+2?,question\n", r"columns seem to be \['text', 'kind'\]"),
        (
            "a.csv",
            "prompt,answer\nWhat is 2 + 2?,4\n3 + 3 будет шесть или пять?,6\n".encode("cp1251"),
            "as UTF-8",
        ),
        ("a.jsonl", '{"prompt": "a", "answer": [1, 2]}', "--answer-column answer.0"),
        (
            "a.jsonl",
            '{"prompt": "a", "gold": {"n": 1}}',
            r"\['gold', 'gold.n'\] with --answer-column",
        ),
        ("a.jsonl", as_lines([{"messages": [*CHAT, REPLY]}]), "--reply-is-answer"),
        (
            "a.jsonl",
            as_lines([{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}]),
            "as text",
        ),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.parquet", FILES["set [1].parquet"][:-9], "cannot read"),
        ("a.jsonl.gz", FILES["packed.jsonl.gz"][:-9], "ended before"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, contents, complaint):
    with pytest.raises(InvalidError, match=complaint) as raised:
        load(tmp_path, name, contents, answer_column="answer")
    assert name in str(raised.value)


def test_an_answer_that_may_be_misread_gets_a_warning(tmp_path, caplog):
    load(tmp_path, "a.csv", "prompt;answer\na;1,250\nb;2,5\nc;(3)\n", answer_column="answer")
    [warning] = caplog.messages
    assert "line 3: the answer '2,5'" in warning
    assert "2 like it" in warning


def test_a_missing_file_is_not_taken_for_a_data_set(tmp_path):
    with pytest.raises(InvalidError, match="No such file"):
        Prompts(str(tmp_path / "absent.jsonl"))


def test_a_saved_data_set(tmp_path):
    splits = {"train": ROWS[:1], "test": ROWS[1:]}
    saved = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path)
    assert Prompts(str(tmp_path)).rows == splits["train"]
    assert Prompts(str(tmp_path), split="test").rows == splits["test"]
    with pytest.raises(InvalidError, match="its splits are"):
        Prompts(str(tmp_path), split="dev")


def test_each_epoch_has_every_prompt_in_an_order_that_follows_the_seed(tmp_path):
    texts = [f"p{number:02}" for number in range(20)]

    def order(seed):
        prompts = load(tmp_path, "a.json", json.dumps(texts), seed=seed)
        return [row["prompt"] for row in islice(prompts.stream(has_chat_template=False), 40)]

    assert sorted(order(0)[:20]) == sorted(order(0)[20:]) == texts
    assert order(0)[:20] != order(0)[20:]
    assert order(0) == order(0) != order(1)


def test_text_becomes_a_users_message_where_the_model_chats(tmp_path):
    def first(has_chat_template=True, **options):
        prompts = load(tmp_path, "a.json", json.dumps([CHAT[0]["content"]]), **options)
        return next(prompts.stream(has_chat_template=has_chat_template))["prompt"]

    assert first() == CHAT
    assert first(system="Be brief.") == [{"role": "system", "content": "Be brief."}, *CHAT]
    assert first(raw=True) == first(has_chat_template=False) == CHAT[0]["content"]
    with pytest.raises(InvalidError, match="no chat template"):
        first(has_chat_template=False, system="Be brief.")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "4"}}, {}),
        ({"question": CHAT, "final_answer": ["4"]}, {}),
        ({"prompt": CHAT, "more": {"sums": [3, "4"][1:]}}, {"answer_column": "more.sums.0"}),
        ({"more": {"chat": CHAT}, "answer": "4"}, {"column": "more.chat"}),
        ({"messages": [*CHAT, REPLY]}, {"reply_is_answer": True}),
    ],
)
def test_other_trainers_layouts(tmp_path, name, row, options):
    frame = pandas.DataFrame([row])
    saved = {"a.parquet": frame.to_parquet(), "a.jsonl": as_lines([row]), "a.csv": frame.to_csv()}
    prompts = load(tmp_path, name, saved[name], **{"answer_column": ANSWER_COLUMNS} | options)
    assert (prompts.rows[0]["prompt"], prompts.answer_of(prompts.rows[0])) == (CHAT, "4")


def test_tools_lose_the_keys_that_parquet_added_and_may_be_text(tmp_path):
    tools = [[{"name": "add", "parameters": {"a": 1}}], [{"name": "sub", "parameters": {"b": 2}}]]
    frame = pandas.DataFrame({"prompt": ["a", "b"], "tools": tools})
    for name, contents in (("a.parquet", frame.to_parquet()), ("a.csv", frame.to_csv())):
        assert [row["tools"] for row in load(tmp_path, name, contents).rows] == tools


@pytest.mark.parametrize(
    ("contents", "warning"),
    [
        ("prompt;answer\na;1\xa0250,5\nb;12.000\nc;1.250,5\nd;0.125\ne;12.5\n", "(3 like it)"),
        ("prompt,answer\na,1\nTotal,1\n", "line 3: 'Total' looks like a spreadsheet's summary"),
        ("prompt,answer,tools\na,1,calculator\n", "line 2: its tools is not what"),
    ],
)
def test_what_may_be_a_mistake_gets_a_warning(tmp_path, caplog, contents, warning):
    load(tmp_path, "a.csv", contents, answer_column="answer")
    assert [warning in each for each in caplog.messages] == [True]
