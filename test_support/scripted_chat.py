"""A chat pipeline whose model says what a test tells it to, and small templates in the formats that models have."""

import json
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.stored import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, StoredTask

END = "<end>"
SPECIAL = (END, "<turn>", "<pad>", "<call>", "</call>", "<q>", "<idea>", "</idea>")
USER = {"role": "user", "content": "Hi"}
# Each of these writes the variable `calls`, a list of functions.
CALLS = {
    "json": "{% for c in calls %}<call>\n{{ {'name': c.name, 'arguments': c.arguments} | tojson }}\n</call>"
    "{% endfor %}",
    "list": "<call>[{% for c in calls %}{{ {'tool': c.name, 'input': c.arguments} | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}]",
    "bare": "{{ raise_exception('one') if calls[1:] else {'name': calls[0].name, 'parameters': calls[0].arguments} "
    "| tojson }}",
    "named": "{% for c in calls %}<call>{{ c.name }}<q>{{ c.arguments | tojson }}{% endfor %}",
    "python": "<call>[{% for c in calls %}{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}={{ v | pprint }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]</call>",
    "raw_python": "<call>[{% for c in calls %}{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}="
    """{{ "'" ~ v ~ "'" if v is string else v }}{{ '' if loop.last else ', ' }}{% endfor %})"""
    "{{ '' if loop.last else ', ' }}{% endfor %}]</call>",
    "tagged": "{% for c in calls %}<call><use {{ c.name }}>{% for k, v in c.arguments.items() %}<set {{ k }}>\n"
    "{{ v }}\n</set>{% endfor %}</use></call>{% endfor %}",
    "quoted": "{% macro show(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% for c in calls %}<call>do:{{ c.name }}{{ show(c.arguments) }}</call>{% endfor %}",
}


def make_template(calls=CALLS["json"], markers=("<idea>", "</idea>")):
    """Return a template that keeps only the last answer's reasoning. Its switch `thinking` opens or closes that."""
    opening, closing = markers
    return (
        "{{ tools | length if tools }}{% for m in messages %}<turn>{{ m.role }}:"
        f"{{% if m.reasoning_content and loop.last %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
        "{{ m.content }}{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        f"{calls}{{% endif %}}{END}{{% endfor %}}{{% if add_generation_prompt %}}<turn>assistant:"
        f"{{% if thinking is defined %}}{opening}{{{{ '' if thinking else '{closing}' }}}}{{% endif %}}{{% endif %}}"
    )


def make_byte_tokenizer(merges=()):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@dataclass
class ScriptedChat:
    """Its model favours the next token of a script, and gives random scores to the others.

    Attributes:
        spare_rows: The head has this number of rows beyond the tokenizer's tokens.
        read: The tokens that the model has been given during the last answer.
    """

    template: str = field(default_factory=make_template)
    tokenizer: Tokenizer = field(default_factory=make_byte_tokenizer)
    spare_rows: int = 0
    tidies: bool = False

    def __post_init__(self):
        self.tokenizer.add_special_tokens(list(SPECIAL))
        config = {"eos_token_id": self.tokenizer.token_to_id(END), "max_new_tokens": 400}
        files = {
            TOKENIZER: self.tokenizer.to_str(),
            TOKENIZER_CONFIG: "{}",
            CHAT_TEMPLATE: self.template,
            GENERATION_CONFIG: json.dumps(config),
        }
        settings = {"cache_length": 999, "max_tokens_per_call": 999, "cache_can_go_back": True}
        settings["tidy_spaces"] = self.tidies
        self.stored = StoredTask("text-generation", "m", settings, {name: one.encode() for name, one in files.items()})
        self.run = Pipeline(make_handler(self.stored, {"forward": self._forward}))
        self._random = torch.Generator().manual_seed(0)
        self.will_say("")

    def will_say(self, text):
        """Set the script of the next answer, and return the pipeline."""
        self._script, self.read = iter(self.tokenizer.encode(text).ids), []
        return self.run

    def _forward(self, ids, _positions):
        self.read += ids[0].tolist()
        logits = torch.randn(1, self.tokenizer.get_vocab_size() + self.spare_rows, generator=self._random)
        if (token := next(self._script, None)) is not None:
            logits[0, token] = 50
        return logits
