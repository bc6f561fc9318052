"""An answer's reasoning and tool calls, on a model that follows a script."""

import json
import pickle
import random
import warnings

import pytest
import transformers as hf
from click.testing import CliRunner

from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli import running_a_task
from lowerkit.cli.main import main
from scripted_chat import CALLS, END, USER, ScriptedChat, make_template

TYPES = {"code": {"type": "string"}, "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "n": {"type": "integer"}}
TOOLS = [
    {"type": "function", "function": {"name": "look-up", "parameters": {"type": "object", "properties": TYPES}}},
    {"name": "now"},
]
ARGUMENTS = {"code": "  f(a , 'b') .\n\"}東", "zip": "123", "n": 7, "from": {"on": [True, None, 0.5]}}
FUNCTIONS = [{"name": "look-up", "arguments": ARGUMENTS}, {"name": "now", "arguments": {}}]
NOW = '<call>{"name": "now", "arguments": {}}</call>'


def write_answer(chat, message):
    """Return the assistant's message as transformers writes it."""
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=chat.tokenizer, chat_template=chat.template)
    return tokenizer.apply_chat_template([USER, message], tools=TOOLS, tokenize=False).partition("assistant:")[2]


def make_message(kind):
    content, functions = ("", FUNCTIONS[:1]) if kind == "bare" else ("Wait.", FUNCTIONS)
    calls = [{"function": function} for function in functions]
    return {"role": "assistant", "content": content, "reasoning_content": "Hm.", "tool_calls": calls}


@pytest.mark.parametrize("kind", CALLS)
def test_an_answer_gives_the_message_from_which_its_template_writes_it(kind):
    chat, wanted = ScriptedChat(make_template(CALLS[kind]), tidies=True), make_message(kind)
    text = write_answer(chat, wanted)
    answer = chat.will_say(text)([USER], tools=TOOLS)
    assert (answer, answer.finish_reason) == (text.removesuffix(END), "end_token")
    assert (answer.content, answer.reasoning) == (wanted["content"], "Hm.")
    assert [call["function"] for call in answer.tool_calls] == [call["function"] for call in wanted["tool_calls"]]
    assert len({call["id"] for call in answer.tool_calls}) == len(answer.tool_calls)
    assert write_answer(chat, answer.message) == text
    stream = chat.will_say(text).stream([USER], tools=TOOLS)
    assert ("".join(stream), stream.message) == (answer, pickle.loads(pickle.dumps(answer)).message)
    messages = [USER, answer.message, {"role": "tool", "content": "9"}]
    assert chat.will_say("Nine." + END)(messages, tools=TOOLS).message == {"role": "assistant", "content": "Nine."}


def test_the_message_is_that_of_transformers_parser():
    chat = ScriptedChat()
    text = write_answer(chat, make_message("json"))
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    fields = {"thinking": {"open": "<idea>", "close": "</idea>"}, "tool_calls": calls, "content": {"close": END}}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=chat.tokenizer)
    theirs = tokenizer.parse_response(text, {"start_anchor": "assistant:", "fields": fields}, prefix="")
    ours = chat.will_say(text)([USER], tools=TOOLS).message
    assert {name: ours[name] for name in fields} | {"tool_calls": [c["function"] for c in ours["tool_calls"]]} == theirs


@pytest.mark.parametrize(
    ("kind", "text", "fault"),
    [
        ("json", '<call>{"name": "now", "arguments": {</call>', "Expecting property name"),
        ("json", '<call>{"name": "later", "arguments": {}}</call>', "'later' is none of the tools"),
        ("json", '<call>{"name": "now", "arguments": [1]}</call>', "not an object"),
        ("json", '<call>{"name": "now", "args": {"n": 1}}</call>', 'no "arguments"'),
        ("json", '<call>{"name": "now", "arguments": {"n": NaN}}</call>', "not JSON compliant"),
        ("bare", '{"name": "now", "parameters": {', "Expecting property name"),
        ("python", "<call>[now(n=print(1))]</call>", "not a plain value"),
        ("tagged", "<call><use look-up><set n>\n1\n</set>", "does not end"),
        ("tagged", NOW, "out of place"),
        ("quoted", "<call>do:now{n:<q>1}</call>", "Expecting value"),
    ],
)
def test_a_malformed_call_stays_in_the_content_and_is_told_of(kind, text, fault):
    with pytest.warns(LowerkitWarning, match=f"a tool call could not be read.*{fault}"):
        answer = ScriptedChat(make_template(CALLS[kind])).will_say(text + END)([USER], tools=TOOLS)
    assert (answer.content, answer.tool_calls) == (text, [])


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_that_is_cut_short_is_never_given_with_fewer_arguments(kind):
    chat, message = ScriptedChat(make_template(CALLS[kind])), make_message(kind)
    text = write_answer(chat, message)
    for length in random.Random(0).sample(range(len(chat.tokenizer.encode(text))), 12):
        with warnings.catch_warnings(action="ignore", category=LowerkitWarning):
            answer = chat.will_say(text)([USER], tools=TOOLS, max_new_tokens=length)
        assert [call["function"] for call in answer.tool_calls] == FUNCTIONS[: len(answer.tool_calls)]


def test_a_good_call_is_kept_beside_a_malformed_one():
    with pytest.warns(LowerkitWarning, match="could not be read"):
        answer = ScriptedChat().will_say(f"{NOW}<call>?</call>{NOW}{END}")([USER], tools=TOOLS)
    assert (answer.content, len(answer.tool_calls)) == ("<call>?</call>", 2)


@pytest.mark.parametrize(
    ("kind", "text"), [("bare", '{"name": "Ada", "born": 1815}'), ("bare", "It is now 9."), ("json", f"<idea>{NOW}")]
)
def test_plain_json_and_a_call_that_is_only_thought_of_are_no_calls(kind, text):
    answer = ScriptedChat(make_template(CALLS[kind])).will_say(text + END)([USER], tools=TOOLS)
    assert (answer, answer.tool_calls) == (text, [])


def test_a_format_that_is_not_understood_is_told_of_and_keeps_its_markers():
    chat = ScriptedChat(make_template("<call>{{ calls[0].name }} with {{ calls[0].arguments | join(' ') }}"))
    with pytest.warns(LowerkitWarning, match="no known format of tool calls"):
        answer = chat.will_say("<call>now with" + END)([USER], tools=TOOLS)
    assert answer == answer.content == "<call>now with" and not answer.tool_calls


def test_a_template_that_writes_no_calls_gets_them_back_in_the_content():
    chat = ScriptedChat("{{ 'Put a call in <tool_call>.' if tools }}" + make_template(""))
    text = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    answer = chat.will_say(text + END)([USER], tools=TOOLS)
    assert (answer.content, answer.tool_calls[0]["function"]) == (text, FUNCTIONS[1])


UNIT = {"$defs": {"unit": {"enum": ["m", "km"]}}, "additionalProperties": False, "required": ["n", "unit"]}
UNIT["properties"] = {
    "n": {"type": "integer", "minimum": 1, "maximum": 9, "nullable": True},
    "unit": {"$ref": "#/$defs/unit"},
}
STRICT_TOOLS = [{"type": "function", "function": {"name": "walk", "parameters": UNIT}}, {"name": "now"}]


@pytest.mark.parametrize("kind", ["json", "list", "bare", "named"])
@pytest.mark.parametrize(
    ("choice", "names"),
    [("required", {"walk", "now"}), ("now", {"now"}), ({"type": "function", "function": {"name": "walk"}}, {"walk"})],
    ids=["required", "a name", "a function"],
)
def test_tool_choice_makes_a_model_that_babbles_call_a_tool_with_fitting_arguments(kind, choice, names):
    chat, called = ScriptedChat(make_template(CALLS[kind])), set()
    for _ in range(12):
        answer = chat.run([USER], tools=STRICT_TOOLS, tool_choice=choice, thinking=False)
        [function] = [call["function"] for call in answer.tool_calls]
        fitting = [{"n": n, "unit": unit} for n in range(1, 10) for unit in ("m", "km")]
        assert function["arguments"] in (fitting if function["name"] == "walk" else [{}])
        assert answer.finish_reason == "end_token"
        assert answer.lstrip() == write_answer(chat, answer.message).removesuffix(END)
        called.add(function["name"])
    assert called == names


def test_a_model_may_reason_before_the_call_that_it_must_make():
    text = '<idea>Hm.</idea><call>\n{"name": "walk", "arguments": {"n": 3, "unit": "km"}}\n</call>'
    answer = ScriptedChat().will_say(text)([USER], tools=STRICT_TOOLS, tool_choice="required")
    assert (answer, answer.reasoning, len(answer.tool_calls)) == (text, "Hm.", 1)
    assert ScriptedChat().will_say("No." + END)([USER], tools=STRICT_TOOLS, tool_choice="auto") == "No."


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("json", {"tools": None}, "tools to choose from"),
        ("json", {"tool_choice": "run"}, "must be .*walk.*, not 'run'"),
        ("json", {"tool_choice": {"function": [1]}}, "must be .*walk"),
        ("json", {"tool_choice": "none"}, "give no tools"),
        ("json", {"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "schema of an object"),
        ("json", {"tools": [{"name": "f", "parameters": {"requird": []}}]}, "'f' has the unknown keyword 'requird'"),
        ("json", {"tools": [{"name": "f", "parameters": {"not": {"const": {}}}}]}, "tool_choice cannot be followed"),
        ("json", {"max_new_tokens": 3}, "does not fit tool_choice: it was cut short"),
        ("python", {}, "arguments of a call as JSON"),
    ],
)
def test_a_tool_choice_that_cannot_be_followed_is_refused(kind, options, message):
    with pytest.raises(LowerkitError, match=message):
        ScriptedChat(make_template(CALLS[kind])).run(
            [USER], **{"tools": STRICT_TOOLS, "tool_choice": "required"} | options
        )


def test_a_tool_without_a_name_is_refused():
    with pytest.raises(LowerkitError, match='each of the tools needs a "name"'):
        ScriptedChat().run.stream([USER], tools=[{"type": "function"}])


@pytest.mark.parametrize(
    ("script", "last", "options", "reasoning", "content"),
    [
        ("<idea>\nHm.\n</idea>\n\nYes.", [], {}, "Hm.", "Yes."),
        ("Hm.</idea>Yes.", [], {"thinking": True}, "Hm.", "Yes."),
        ("Hm.", [], {"thinking": True}, "Hm.", ""),
        (" Yes.<pad>", [], {"thinking": False}, None, " Yes."),
        (" so.</idea>Yes.", [{"role": "assistant", "content": "<idea>Hm,"}], {}, "Hm, so.", "Yes."),
    ],
)
def test_reasoning_is_set_apart_wherever_it_was_opened(script, last, options, reasoning, content):
    answer = ScriptedChat().will_say(script + END)([USER, *last], **options)
    assert (answer.reasoning, answer.content) == (reasoning, content)


def test_a_conversation_reads_only_what_differs_from_the_last_call():
    chat, messages = ScriptedChat(), [USER]
    messages += [chat.will_say("<idea>Hm.</idea>Yes." + END)(messages).message, {"role": "user", "content": "Why?"}]
    chat.will_say(END)(messages)  # The template has taken the reasoning out.
    assert chat.read == chat.tokenizer.encode("Yes.<end><turn>user:Why?<end><turn>assistant:").ids
    chat.will_say("No." + END)(messages)  # This is "try again".
    assert chat.read == chat.tokenizer.encode(":No.").ids


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Return a function that runs `lowerkit run --json` on a model with this script."""
    chat = ScriptedChat()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running_a_task, "load_handler", lambda *_: chat.run._handler)
    files = {"tools": json.dumps(TOOLS), "schema": '{"enum": [[1]]}', "broken": "{", "null": "null"}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(content, encoding="utf-8-sig")

    def run(script, arguments, stdin=None):
        chat.will_say(script)
        result = CliRunner().invoke(main, ["run", "m.pte", "--json", *arguments.split()], stdin, catch_exceptions=False)
        return result.output if result.exit_code else json.loads(result.stdout)

    return run


def test_the_command_takes_tools_stops_a_schema_and_a_switch(command):
    message = command(f"Hm.</idea>{NOW}{END}", "Hi --tools tools.json --option thinking=true")["message"]
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]) == ("Hm.", FUNCTIONS[1])
    assert command("a;b.c", "Hi --stop . --stop ;")["result"] == "a"
    assert command("", "Hi --json-schema schema.json --option thinking=false")["result"] == "[1]"


def test_a_conversation_takes_a_line_for_the_result_of_each_call(command):
    messages = command(f"{NOW}{NOW}{END}Ten.{END}", "--tools tools.json", "When?\n9\n10\n")["result"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool", "assistant"]
    assert [one["tool_call_id"] for one in messages[2:4]] == [call["id"] for call in messages[1]["tool_calls"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tools missing.json", "cannot read"),
        ("--tools broken.json", "broken.json is not JSON"),
        ("--tools schema.json", "tools must be a list of dicts"),
        ("--json-schema null.json", "holds null"),
    ],
)
def test_the_command_refuses_a_wrong_file(command, arguments, message):
    assert message in command("", f"Hi {arguments}")
