"""Prompts without transformers, against transformers, on a tokenizer and a template that both add a BOS."""

import json

import pytest
import transformers

from llm_python.contract import lifetime
from llm_python.contract.errors import InvalidRequestError, SetupError
from llm_python.contract.options import Options
from llm_python.contract.settings import Settings
from llm_python.models.resolve import resolve
from llm_python.text.lane import Lane
from llm_python.text.prompts import Preparer
from llm_python.text.record import limits_of, read_record
from llm_python.text.template import read_template
from testbed.checkpoints import prose

CHAT = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "你好 {{ 7 * 7 }}\n"}]
AS_CHAT = Options(prompt_format="messages", max_tokens=1)


@pytest.fixture(scope="module")
def model(tiny):
    record = resolve(str(tiny()), None, False)
    return record, limits_of(read_record(record), Settings()), transformers.AutoTokenizer.from_pretrained(tiny())


def test_text_and_chats_get_one_bos_and_transformers_tokens(model):
    record, limits, theirs = model
    preparer = Preparer(record, None, limits)
    for text in ("", " leading space", "é\0👩‍👩‍👧 </s>"):
        assert preparer.prepare(text.encode(), Options()).ids == theirs(text).input_ids
    ids = preparer.prepare(json.dumps(CHAT).encode(), AS_CHAT).ids
    assert ids == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ids.count(1) == 1


def test_truncating_a_long_text_keeps_exactly_its_last_tokens(model):
    record, limits, theirs = model
    for kept in (1, 100, 2000):
        prepared = Preparer(record, None, limits).prepare((prose() * 9).encode(), Options(truncate=kept, max_tokens=1))
        assert prepared.ids == theirs(prose() * 9).input_ids[-kept:]


@pytest.mark.parametrize(
    ("template", "said"),
    [("{{ raise_exception('roles must alternate') }}", "must alternate"), ("{{ ''.__class__.__mro__ }}", "unsafe")],
)
def test_a_template_may_refuse_and_stays_in_its_sandbox(model, template, said):
    with pytest.raises(InvalidRequestError, match=said):
        Preparer(model[0], template, model[1]).prepare(json.dumps(CHAT).encode(), AS_CHAT)


def test_a_template_file_reads_the_same_however_it_was_saved_and_a_broken_one_stops_the_start(tmp_path):
    (tmp_path / "t").write_bytes("a\r\n{{ b }}".encode("utf-8-sig"))
    assert read_template(str(tmp_path / "t")) == "a\n{{ b }}"
    (tmp_path / "t").write_text("{% if %}")
    with pytest.raises(SetupError, match="chat_template"):
        read_template(str(tmp_path / "t"))


def test_a_child_that_passes_its_deadline_is_replaced(model, monkeypatch):
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    lane = Lane(model[0], endless, model[1])
    try:
        with monkeypatch.context() as patch, pytest.raises(InvalidRequestError, match="passed the limit of 2 s"):
            patch.setattr("llm_python.text.lane.PREPARATION_SECONDS", 2)
            lane.prepare([(json.dumps(CHAT).encode(), AS_CHAT)])
        assert lane.prepare([(b"Hi", Options())])[0].ids == model[2]("Hi").input_ids
    finally:
        lane.stop()


def test_a_lane_works_under_a_lower_cap_on_memory_than_its_own(model, monkeypatch):
    record, limits, theirs = model
    python = lifetime.python
    monkeypatch.setattr(lifetime, "python", lambda *words: ["prlimit", f"--data={2 * 2**30}", *python(*words)])
    lane = Lane(record, None, limits)
    try:
        assert lane.prepare([(b"Hello", Options())])[0].ids == theirs("Hello").input_ids
    finally:
        lane.stop()
