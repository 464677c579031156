"""A turn's grammar and its parser agree, however the text is cut, also where the markers are not tokens."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bulkhead.gateway.openai.parser import TurnParser
from bulkhead.gateway.openai.tools import FORMATS, for_template, format_of
from bulkhead.gateway.openai.turn import Calling, Turn, thinking_after
from llm_python.contract.grammar import Grammar
from llm_python.models.resolve import resolve
from llm_python.text.grammar import GrammarCompiler
from testbed.clients import published_template

QWEN, LLAMA, MISTRAL = FORMATS
TRICKY = r'{"a": "}\"{\\", "b": {"c": []}}'
BOTH = [["f", TRICKY], ["fn", "{}"]]


def turn(form, thinking="never"):
    return Turn(thinking, Calling(form, dict.fromkeys(["f", "fn"], {"type": "object"}), False, True), {})  # noqa: RUF024


def qwen(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


CASES = [
    (turn(QWEN), f"Let me see.\n{qwen('f', TRICKY)}\n{qwen('fn', '{}')}", "", "Let me see.\n", BOTH),
    (turn(QWEN), "a < b, and <tool_cal is no tag <tool", "", "a < b, and <tool_cal is no tag <tool", []),
    (turn(QWEN, "maybe"), f"<think>\nHm.\n</think>\n\n{qwen('fn', '{}')}", "Hm.\n", "", BOTH[1:]),
    (turn(QWEN, "maybe"), "<thin ice", "", "<thin ice", []),
    (turn(QWEN, "begun"), "Hm </thin.</think>\n\nYes.\n", "Hm </thin.", "Yes.\n", []),
    (turn(LLAMA), f'{{"name": "f", "parameters": {TRICKY}}}; {{"name": "fn", "parameters": {{}}}}', "", "", BOTH),
    (turn(LLAMA), '<|python_tag|>{"name": "fn", "parameters": {}}', "", "", BOTH[1:]),
    (turn(LLAMA), '{"name": "Bob"}', "", '{"name": "Bob"}', []),
    (turn(LLAMA), 'Write {"name": "f", "parameters": 1}', "", 'Write {"name": "f", "parameters": 1}', []),
    (
        turn(MISTRAL),
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {TRICKY}}}, {{"name": "fn", "arguments": {{}}}}]',
        "",
        "",
        BOTH,
    ),
    (turn(MISTRAL), '[TOOL_CALLS][{"name": "fn", "arguments": {}}]', "", "", BOTH[1:]),
]


@pytest.mark.parametrize(("shape", "text", "reasoning", "content", "calls"), CASES, ids=range(len(CASES)))
@given(cuts=st.sets(st.integers(0, 170)) | st.just(set(range(200))))
def test_a_turn_is_parsed_alike_however_it_is_cut(shape, text, reasoning, content, calls, cuts):
    parser, edges = TurnParser(shape), [0, *sorted(cuts), None]
    deltas = [parser.push(text[start:end], final=end is None) for start, end in itertools.pairwise(edges)]
    found = []
    for call in (call for delta in deltas for call in delta.calls):
        found += [[call.name, ""]] if call.name else []
        found[call.index][1] += call.arguments
    assert "".join(delta.reasoning for delta in deltas) == reasoning
    assert "".join(delta.content for delta in deltas) == content
    assert found == calls


def test_the_grammar_allows_those_turns_and_no_broken_call():
    compiler = GrammarCompiler(resolve("HuggingFaceTB/SmolLM2-135M-Instruct", None, refresh=False))

    def allows(shape, text, answer=None):
        matcher = compiler.matcher(Grammar("grammar", shape.lark(answer)))
        return matcher.consume_tokens(compiler.tokenizer.tokenize_str(text)) and matcher.is_accepting()

    assert [allows(shape, text) for shape, text, *_ in CASES] == [True] * len(CASES)
    assert not allows(turn(QWEN), qwen("unknown", "{}"))
    assert not allows(turn(QWEN), qwen("f", "{oops}"))
    assert not allows(turn(LLAMA), '{"name": "f", "parameters": 1}')
    assert not allows(turn(MISTRAL), "[TOOL_CALLS] none")
    for answer, good in ((Grammar("regex", r"\d/\d"), "1/2"), (Grammar("choices", '["a", "b"]'), "b")):
        assert allows(Turn("begun", None, {}), f"Hm.</think>\n\n{good}", answer)
        assert not allows(Turn("begun", None, {}), "Hm.</think>\n\nc", answer)


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        (QWEN, "qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507"),
        (LLAMA, "llama3_1 llama3_2"),
        (MISTRAL, "mistral_7b_v0_3 mistral_nemo"),
        (None, "smollm2 llama3 gemma3 qwen3_coder glm4moe deepseekv3 mistral_medium_3_5 gptoss"),
    ],
)
def test_the_format_is_told_from_the_published_template(expected, names):
    assert {format_of(published_template(name).read_text()) for name in names.split()} == {expected}


def test_the_prompts_end_tells_whether_thinking_has_begun():
    endings = ["assistant\n", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"]
    assert list(map(thinking_after, endings)) == ["maybe", "begun", "never"]


def test_ids_from_another_server_are_made_fit_for_mistral():
    call = {"id": "call_0123456789abcdef", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"]}]
    asked, told = for_template(messages, MISTRAL)
    assert asked["tool_calls"][0]["id"] == told["tool_call_id"]
    assert len(told["tool_call_id"]) == 9
