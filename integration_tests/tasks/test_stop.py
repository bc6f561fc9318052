"""The option `stop`, on a model that follows a script."""

import pytest

from lowerkit import LowerkitError
from scripted_chat import END, USER, ScriptedChat, make_byte_tokenizer


@pytest.mark.parametrize(
    ("script", "stop", "wanted", "reason"),
    [
        ("one, two. three", "two", "one, ", "stop_string"),
        ("one, two. three", ["three", ". t"], "one, two", "stop_string"),
        ("aaab", "aab", "a", "stop_string"),
        ("1xyz2", "y", "1x", "stop_string"),
        ("1xyz2", ["z", "xy"], "1", "stop_string"),
        ("a東京", "京", "a東", "stop_string"),
        ("one tw", "two", "one tw", "end_token"),
        ("one<turn>two", "<turn>", "one", "stop_string"),
        ("a<pad>bc", "ab", "", "stop_string"),
        ("x and y", ":x", "x and y", "end_token"),
        ("one", [], "one", "end_token"),
    ],
)
def test_the_text_ends_before_the_string_whole_or_in_pieces(script, stop, wanted, reason):
    chat = ScriptedChat(tokenizer=make_byte_tokenizer([("x", "y"), ("xy", "z")]))
    answer = chat.will_say(script + END)([USER], stop=stop)
    assert (answer, answer.content, answer.finish_reason) == (wanted, wanted, reason)
    stream = chat.will_say(script + END).stream("Say:", stop=stop)
    assert ("".join(stream), stream.finish_reason, stream.message) == (wanted, reason, None)


def test_only_what_may_start_the_string_is_held_back_and_no_token_is_made_after_it():
    chat = ScriptedChat()
    assert list(chat.will_say("a-b--cdef").stream(">", stop="--")) == ["a", "-b"]
    assert chat.tokenizer.decode(chat.read) == ">a-b-"


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        ("", "stop must be a text that is not empty"),
        ([1], "stop must be"),
        ("<turn>user", "joins other text to <turn>"),
    ],
)
def test_a_string_that_cannot_stop_a_text_is_refused(stop, message):
    with pytest.raises(LowerkitError, match=message):
        ScriptedChat().run.stream([USER], stop=stop)
