"""Tools and thinking through the `openai` package, with the chat templates that the model makers publish.

The model is random: biases steer it into a call or away from one, and the grammar does the rest.
"""

import json

import jsonschema
import pytest
import transformers

from testbed.checkpoints import VOCABULARY, write_tiny
from testbed.clients import published_template
from testbed.server import Server

PLAIN = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
SPECIAL = ["<|python_tag|>", "[TOOL_CALLS]"]
MARKERS = {"qwen3": "<tool_call>", "llama3_1": "<|python_tag|>", "mistral_7b_v0_3": "[TOOL_CALLS]"}
SCHEMAS = {
    "weather": {"properties": {"city": {"enum": ["Oslo", 'K"ln}']}}, "required": ["city"]},
    "clock": {"properties": {"zone": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["zone"]},
}
SCHEMAS = {name: {"type": "object", **schema, "additionalProperties": False} for name, schema in SCHEMAS.items()}
DESCRIBED = [
    {"type": "function", "function": {"name": n, "description": "Tells.", "parameters": s}} for n, s in SCHEMAS.items()
]
TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in DESCRIBED]
QUESTION = [{"role": "user", "content": "What is it like in Oslo now?"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = write_tiny(
        tmp_path_factory.mktemp("marked"), "llama", vocab_size=VOCABULARY + 6, max_position_embeddings=4096
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(PLAIN)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 3.0, "top_k": 300}')
    return tokenizer


@pytest.fixture(scope="module", params=MARKERS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def gateway(family, tokenizer, reach):
    flags = [
        "--model-id",
        tokenizer.name_or_path,
        "--served-model-name=m",
        "--chat-template",
        published_template(family),
    ]
    with Server(*flags) as server:
        yield reach(server)


@pytest.fixture
def chat(gateway, tokenizer):
    def ask(messages=QUESTION, stream=False, biases={}, **fields):  # noqa: B006
        biases = {
            str(tokenizer.convert_tokens_to_ids(text)): bias for text, bias in ({"<think>": -100} | biases).items()
        }
        fields = {"model": "m", "messages": messages, "seed": 1, "max_tokens": 300, "logit_bias": biases} | fields
        if not stream:
            return gateway.openai.chat.completions.create(**fields)
        with gateway.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
            events.until_done()
            return events.current_completion_snapshot

    return ask


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def check(choice):
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert calls(choice)
    for name, arguments in calls(choice):
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_of_parallel_calls_results_and_answer(chat, family, tokenizer, stream):
    asked = chat(stream=stream, tools=TOOLS, n=16, max_tokens=900, biases={MARKERS[family]: 100})
    choice = next(choice for choice in asked.choices if len(calls(choice)) == 2)
    check(choice)
    made = choice.message.tool_calls
    assert made[0].id != made[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": f"result {n}"} for n, call in enumerate(made)]
    away = {MARKERS[family]: -100, "</s>": -100}
    answered = chat([*QUESTION, choice.message, *results], stream, away, tools=TOOLS, stop="e", n=4)
    assert {(choice.finish_reason, choice.message.tool_calls) for choice in answered.choices} == {("stop", None)}
    assert any(choice.message.content for choice in answered.choices)

    past = [
        {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call, (name, arguments) in zip(made, calls(choice), strict=True)
    ]
    turns = [{"role": "assistant", "content": "", "tool_calls": past}, *results]
    if family == "llama3_1":  # its template takes one call at a time
        turns = [
            turn
            for call, result in zip(past, results, strict=True)
            for turn in (turns[0] | {"tool_calls": [call]}, result)
        ]
    template = published_template(family).read_text()
    expected = tokenizer.apply_chat_template(
        [*QUESTION, *turns], DESCRIBED, chat_template=template, add_generation_prompt=True
    )
    assert answered.usage.prompt_tokens == len(expected["input_ids"])


def test_required_calls_are_the_same_streamed_and_not(chat):
    whole, streamed = (chat(stream=s, tools=TOOLS, tool_choice="required", n=6, max_tokens=1200) for s in (False, True))
    assert list(map(calls, whole.choices)) == list(map(calls, streamed.choices))
    assert {name for choice in whole.choices for name, _ in calls(choice)} == set(SCHEMAS)
    for choice in (*whole.choices, *streamed.choices):
        check(choice)


def test_a_named_tool_and_no_parallel_calls_mean_one_call(chat):
    named = chat(tools=DESCRIBED, tool_choice={"type": "function", "function": {"name": "clock"}}, n=6)
    single = chat(tools=DESCRIBED, tool_choice="required", parallel_tool_calls=False, n=6)
    assert [[name for name, _ in calls(choice)] for choice in named.choices] == [["clock"]] * 6
    for choice in (*named.choices, *single.choices):
        check(choice)
        assert len(calls(choice)) == 1


def test_none_leaves_the_tools_out_and_a_chat_samples_as_the_model_recommends(chat, gateway, tokenizer):
    found = chat(
        tools=TOOLS, tool_choice="none", max_tokens=20, biases=dict.fromkeys(PLAIN + SPECIAL + ["<s>", "<unk>"], -100)
    )
    bans = dict.fromkeys(tokenizer.convert_tokens_to_ids(PLAIN + SPECIAL + ["<s>", "<unk>"]), -100)
    options = {"temperature": 3, "top_k": 300, "seed": 1, "max_tokens": 20, "logit_bias": bans}
    assert found.choices[0].message.content == gateway.server.client.chat(QUESTION, **options).text


@pytest.mark.parametrize("family", ["qwen3"], indirect=True)
@pytest.mark.parametrize("stream", [False, True])
def test_thinking_is_apart_and_grammars_and_calls_begin_where_it_ends(chat, stream):
    thoughtful = {"<think>": 100, "</think>": 10}
    shaped = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMAS["weather"]}}
    answers = chat(stream=stream, biases=thoughtful, response_format=shaped, n=4, max_tokens=1500).choices
    called = chat(stream=stream, biases=thoughtful, tools=TOOLS, tool_choice="required", n=4, max_tokens=1200).choices
    for choices in (answers, called):
        thoughts = [getattr(choice.message, "reasoning_content", "") for choice in choices]
        assert any(thoughts)
        assert "think>" not in "".join(thoughts)
    for choice in answers:
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS["weather"])
    for choice in called:
        check(choice)
    (curt,) = chat(stream=stream, biases=thoughtful, response_format=shaped, reasoning_effort="none").choices
    assert not hasattr(curt.message, "reasoning_content")
