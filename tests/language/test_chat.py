"""Conversations are rendered as transformers renders them, and each answer follows its prompt."""

import datetime
import json

import hypothesis
import pyarrow.parquet
import pytest
import transformers
from hypothesis import strategies as st

import kdjax
from kdjax.config.schema import DataConfig
from kdjax.data.text import corpus
from kdjax.formats.stated import language_tokenizer
from kdjax.runs import workdir
from tests.language import tiny

GENERATION_PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}[end]{% endfor %}"
)
PLAIN = TURNS + GENERATION_PROMPT
WITH_TOOLS = "{% if tools is not none %}{{ tools | tojson }}{% endif %}" + PLAIN
# As DeepSeek-R1's does, this removes the reasoning from every answer.
STRIPPING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}[end]{% endfor %}"
    + GENERATION_PROMPT
)
OPENING = STRIPPING + "{% if add_generation_prompt %}<think>\n{% endif %}"
# As Qwen3's does, this keeps the reasoning of the last message only.
LAST_ONLY = STRIPPING.replace("m.content.split", "m.content if loop.last else m.content.split")
TOOLS = [{"type": "function", "function": {"name": "track", "parameters": {"default": None}}}]
TOOL_CALLS = [{"type": "function", "function": {"name": "track", "arguments": {"id": "é<"}}}]


def create_messages(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    tiny.saved(directory)
    return directory


def read_contents(checkpoint, template, record, date=None, **settings):
    settings = {"eos_token": "</s>", "bos_token": "<s>", "chat_template": template} | settings
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(settings))
    config = DataConfig(source=str(tiny.write_records(checkpoint / "chat.jsonl", [record])))
    return corpus.read_corpus(config, language_tokenizer(str(checkpoint)), date=date)


def read_segments(*arguments, **keywords):
    """Returns the text of each segment, with its targets between « and »."""
    (document,) = read_contents(*arguments, **keywords).splits["train"].sample(1)
    texts = []
    for text, spans, *_ in document.segments:
        for start, stop in reversed(spans):
            text = f"{text[:start]}«{text[start:stop]}»{text[stop:]}"
        texts.append(text)
    return texts


CHAT = create_messages("Q", "A")
CALL = {"role": "assistant", "content": None, "tool_calls": TOOL_CALLS}
NAMED_TEMPLATES = [
    {"name": "default", "template": PLAIN},
    {"name": "tool_use", "template": WITH_TOOLS},
]


@pytest.mark.parametrize(
    ("template", "messages", "variables"),
    [
        (WITH_TOOLS, CHAT, {}),
        (WITH_TOOLS, CHAT, {"tools": TOOLS}),
        (NAMED_TEMPLATES, CHAT, {"tools": TOOLS}),
        ("{{ documents[0].text }}" + PLAIN, CHAT, {"documents": [{"text": "D"}]}),
        (PLAIN, [CHAT[0], CALL, {"role": "tool", "content": "T"}, CHAT[1]], {}),
        ("{{ bos_token }}{% generation %}{{ eos_token }}{% endgeneration %}" + PLAIN, CHAT, {}),
        (
            PLAIN.replace("m.content or ''", "m.content[0].text"),
            create_messages([{"type": "text", "text": "Q"}], [{"type": "text", "text": "A"}]),
            {},
        ),
    ],
    ids=["no tools", "tools", "named", "documents", "null content", "tags", "content parts"],
)
def test_the_text_is_that_of_apply_chat_template(template, messages, variables, checkpoint):
    (text,) = read_segments(checkpoint, template, {"messages": messages} | variables)
    reference = transformers.AutoTokenizer.from_pretrained(checkpoint)
    expected = reference.apply_chat_template(messages, tokenize=False, **variables)
    assert text.replace("«", "").replace("»", "") == expected
    assert text.endswith("[assistant]«A[end]»")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {
                "system": "S",
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            },
            "[system]S[end][user]Q[end][assistant]«A[end]»",
        ),
        (
            {
                "tools": '[{"name": "f"}]',
                "conversations": [
                    {"from": "human", "value": "Q"},
                    {"from": "function_call", "value": '{"name": "f"}'},
                    {"from": "observation", "value": "T"},
                ],
            },
            '[{"name": "f"}][user]Q[end][assistant]'
            '«[{"type": "function", "function": {"name": "f"}}][end]»',
        ),
        (
            {"instruction": "Q", "input": "I", "output": "A", "history": [["P", "B"]]},
            "[user]P[end][assistant]«B[end]»[user]Q\n\nI[end][assistant]«A[end]»",
        ),
        (
            {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT]},
            "[user]Q[end][assistant]A[end][user]Q[end][assistant]«A[end]»",
        ),
        (
            {"messages": CHAT, "chat_template_kwargs": {"persona": "P"}},
            "P[user]Q[end][assistant]«A[end]»",
        ),
    ],
    ids=["ShareGPT", "ShareGPT with tools", "Alpaca", "weight", "chat_template_kwargs"],
)
def test_other_layouts_are_read(record, expected, checkpoint):
    assert read_segments(checkpoint, "{{ persona }}" + WITH_TOOLS, record) == [expected]


def test_parquet_adds_no_null_fields_to_tool_calls(checkpoint, tmp_path):
    other_calls = [{"type": "function", "function": {"name": "f", "arguments": {"city": "Oslo"}}}]
    record = {"messages": [CHAT[0], CALL]}
    other = {"messages": [CHAT[0], CALL | {"tool_calls": other_calls}]}
    (expected,) = read_contents(checkpoint, PLAIN, record).splits["train"].sample(1)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record, other]), tmp_path / "d.parquet")
    config = DataConfig(source=str(tmp_path / "d.parquet"))
    contents = corpus.read_corpus(config, language_tokenizer(str(checkpoint)))
    assert contents.splits["train"].sample(2)[0] == expected


def test_alpaca_records_need_no_chat_template(checkpoint):
    record = {"instruction": "Q", "input": "I", "output": "A"}
    assert read_segments(checkpoint, None, record) == ["Q\n\nI\n\n«A»"]
    with pytest.raises(
        kdjax.KdjaxError, match=r"line 1 is a conversation, but .* no chat_template"
    ):
        read_segments(checkpoint, None, {"messages": CHAT})


def test_fields_that_are_not_used_are_named(checkpoint):
    record = {"messages": [CHAT[0] | {"name": "Ada"}, CALL], "tools": TOOLS, "score": 3}
    assert read_contents(checkpoint, PLAIN, record).passed_over == (
        "columns score",
        "name, tools (which the chat template does not read)",
    )
    record = {"messages": [CHAT[0], CALL], "tools": TOOLS}
    assert read_contents(checkpoint, WITH_TOOLS, record).passed_over == ()


@pytest.mark.parametrize("template", [STRIPPING, OPENING, LAST_ONLY], ids=["strip", "open", "last"])
def test_each_answer_has_its_reasoning_and_sees_none_of_the_earlier(template, checkpoint):
    messages = create_messages("Q", "<think>\nR</think>A", "P", "<think>\nS</think>B")
    opening = "<think>\n«" if template == OPENING else "«<think>\n"
    assert read_segments(checkpoint, template, {"messages": messages}) == [
        f"[user]Q[end][assistant]{opening}R</think>A[end]»",
        f"[user]Q[end][assistant]A[end][user]P[end][assistant]{opening}S</think>B[end]»",
    ]


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (OPENING, {"reasoning_content": "R"}, "<think>\n«R\n</think>\n\nA[end]»"),
        (OPENING, {"content": "R</think>A"}, "<think>\n«R</think>A[end]»"),
        (OPENING, {}, "<think>\n«\n</think>\n\nA[end]»"),
        (STRIPPING, {"reasoning_content": "R"}, "«<think>\nR\n</think>\n\nA[end]»"),
        (STRIPPING, {}, "«A[end]»"),
        (PLAIN + "{% if add_generation_prompt %}: {% endif %}", {}, ": «A[end]»"),
    ],
)
def test_an_answer_continues_the_generation_prompt(template, answer, expected, checkpoint):
    record = {"messages": [CHAT[0], CHAT[1] | answer]}
    assert read_segments(checkpoint, template, record) == [f"[user]Q[end][assistant]{expected}"]


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    st.sampled_from([PLAIN, STRIPPING, OPENING, LAST_ONLY]),
    st.lists(st.tuples(st.text("ab \n", max_size=4), st.booleans()), min_size=1, max_size=4),
)
def test_every_answer_is_trained_once_after_its_generation_prompt(checkpoint, template, turns):
    contents = []
    for text, has_reasoning in turns:
        contents += [text, f"<think>\n{text}</think>c{text}" if has_reasoning else f"c{text}"]
    messages = create_messages(*contents)
    split = read_contents(checkpoint, template, {"messages": messages}).splits["train"]
    (document,) = split.sample(1)
    spans = [(text, *span) for text, spans, *_ in document.segments for span in spans]
    reference = transformers.AutoTokenizer.from_pretrained(checkpoint)
    for index, (text, start, stop) in zip(range(1, len(messages), 2), spans, strict=True):
        assert text[:start] == reference.apply_chat_template(
            messages[:index], add_generation_prompt=True, tokenize=False
        )
        assert text[:stop].endswith(messages[index]["content"] + "[end]")


def test_strftime_now_gives_the_date_and_does_not_change_a_documents_identity(checkpoint):
    arguments = checkpoint, "{{ strftime_now('%d %b %Y') }}" + PLAIN, {"messages": CHAT}
    dates = datetime.date(2024, 7, 26), datetime.date(2025, 1, 2)
    assert read_segments(*arguments, dates[0]) == ["26 Jul 2024[user]Q[end][assistant]«A[end]»"]
    first, second = (read_contents(*arguments, date).splits["train"].identities for date in dates)
    assert first == second


def test_a_run_keeps_the_date_that_it_started_on(tmp_path, monkeypatch, capsys):
    job = tiny.job(tmp_path, baseline=False, train={"steps": 1, "batch_size": 8})
    job["teacher"] = {"weights": job["teacher"]["weights"], "min_accuracy": 0}
    template = "{{ ' ba' * (strftime_now('%d') | int) }}" + tiny.TEMPLATE
    tiny.update_json(tmp_path / "teacher/tokenizer_config.json", chat_template=template)
    records = [{"messages": create_messages(word, "be")} for word in tiny.WORDS]
    tiny.write_records(tmp_path / "t.jsonl", records)
    for day in 1, 2:
        monkeypatch.setattr(workdir, "_get_today", lambda day=day: datetime.date(2025, 1, day))
        kdjax.distill(job)
    assert "nothing was trained" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}",
            "time limit",
        ),
        ("{{ 'a' * 10 ** 11 }}", "memory limit"),
        ("{{ 'a' * 10 ** 6 }}", "1,000,000 characters exceed the limit"),
        ("{{ raise_exception('roles must alternate') }}", "line 1 .*roles must alternate"),
        ("{% if %}", "fails on .* line 1"),
    ],
)
def test_a_failing_or_unbounded_template_is_refused(template, message, checkpoint):
    with pytest.raises(kdjax.KdjaxError, match=message):
        read_segments(checkpoint, template, {"messages": CHAT})
    assert read_segments(checkpoint, PLAIN, {"messages": CHAT})


def test_control_tokens_that_transformers_would_sanitize_are_refused(checkpoint):
    record = {"messages": create_messages("Q </s>", "A")}
    with pytest.raises(kdjax.KdjaxError, match=r"'</s>', and .* sets sanitize_control_tokens"):
        read_segments(checkpoint, PLAIN, record, sanitize_control_tokens=True)
