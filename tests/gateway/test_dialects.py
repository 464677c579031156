"""Each dialect through its own clients, on the default model."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from testbed.clients import run_client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three best things about the sea are"
QUESTION = [{"role": "user", "content": "Name a colour and say why you like it."}]
SEEDED = {"temperature": 0.9, "top_p": 0.9, "seed": 11}
COUNTING = "1, 2, 3, 4,"


@pytest.fixture
def hub(real):
    return InferenceClient(base_url=real.url, api_key="unused")


def test_the_same_seeded_request_gives_the_same_text_in_every_dialect(real, hub):
    expected = real.server.client.generate(PROMPT, max_tokens=20, **SEEDED).text
    assert expected != real.server.client.generate(PROMPT, max_tokens=20).text
    complete = real.openai.completions.create
    sglang = {"text": PROMPT, "sampling_params": {"max_new_tokens": 20, "temperature": 0.9, "top_p": 0.9}}
    sglang["sampling_params"]["sampling_seed"] = 11
    *cumulative, end = real.events(real.post("/generate", sglang | {"stream": True}))
    texts = [
        complete(model=MODEL, prompt=PROMPT, max_tokens=20, **SEEDED).choices[0].text,
        "".join(c.choices[0].text for c in complete(model="tgi", prompt=PROMPT, max_tokens=20, stream=True, **SEEDED)),
        hub.text_generation(PROMPT, max_new_tokens=20, **SEEDED),
        "".join(hub.text_generation(PROMPT, max_new_tokens=20, stream=True, **SEEDED)),
        real.post("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": 20, **SEEDED}}).json()[
            "generated_text"
        ],
        real.post("/generate", sglang).json()["text"],
        cumulative[-1]["text"],
    ]
    assert texts == [expected] * 7
    assert end == "[DONE]"
    assert all(expected.startswith(event["text"]) for event in cumulative)


def test_a_chat_is_the_same_over_grpc_openai_and_huggingface_hub(real, hub):
    expected = real.server.client.chat(QUESTION, max_tokens=20, **SEEDED)
    framework = {"user": "u", "metadata": {"a": "b"}, "store": False, "parallel_tool_calls": False}
    whole = real.openai.chat.completions.create(
        model=MODEL, messages=QUESTION, max_completion_tokens=20, **SEEDED, **framework
    )
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    streamed = hub.chat_completion(QUESTION, max_tokens=20, stream=True, **SEEDED)
    assert whole.choices[0].message.content == expected.text
    assert hub.chat_completion(QUESTION, max_tokens=20, **SEEDED).choices[0].message.content == expected.text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in streamed) == expected.text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        expected.num_input_tokens,
        len(expected.tokens),
    )


def test_a_streamed_chat_with_several_choices_adds_up_to_the_whole_one(real):
    request = {"model": MODEL, "messages": QUESTION, "max_tokens": 12, "n": 3, "logprobs": True, "top_logprobs": 2}
    whole = real.openai.chat.completions.create(**request, seed=-5)
    chunks = list(
        real.openai.chat.completions.create(**request, seed=-5, stream=True, stream_options={"include_usage": True})
    )
    assert len({choice.message.content for choice in whole.choices}) > 1
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks[:-1] if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [score for part in own if part.logprobs for score in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in own if part.finish_reason] == [choice.finish_reason]
        assert {len(score.top_logprobs) for score in choice.logprobs.content} == {2}
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)


def test_completions_echo_and_score_prompts_as_evaluation_harnesses_ask(real):
    scored = real.server.client.generate(PROMPT, max_tokens=1, prompt_logprobs=True).prompt_tokens
    ids = [token.id for token in scored]
    result = real.openai.completions.create(model=MODEL, prompt=[ids, ids[:3]], echo=True, logprobs=1, max_tokens=0)
    first, second = result.choices
    assert (first.text, second.text, second.index) == (PROMPT, "The three best", 1)
    assert first.logprobs.token_logprobs == [token.log_prob for token in scored]
    assert [
        PROMPT[offset:].startswith(token)
        for offset, token in zip(first.logprobs.text_offset, first.logprobs.tokens, strict=True)
    ] == [True] * len(ids)
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (len(ids) + 3, 0)


def test_completions_default_to_16_tokens_and_leave_out_the_stop_string(real):
    assert real.openai.completions.create(model=MODEL, prompt=COUNTING, temperature=0).usage.completion_tokens == 16
    (choice,) = real.openai.completions.create(model=MODEL, prompt=COUNTING, top_p=0, stop=" 7", echo=True).choices
    assert (choice.text, choice.finish_reason) == (COUNTING + " 5, 6,", "stop")


def test_best_of_picks_the_highest_mean_log_probability(real, hub):
    found = hub.text_generation(PROMPT, max_new_tokens=8, best_of=4, details=True, **SEEDED)
    others = found.details.best_of_sequences
    means = [sum(token.logprob for token in one.tokens) / len(one.tokens) for one in (found.details, *others)]
    assert len(set(means)) == 4
    assert means[0] == max(means)
    (choice,) = real.openai.completions.create(model=MODEL, prompt=PROMPT, max_tokens=8, best_of=4, **SEEDED).choices
    assert choice.text == found.generated_text


def test_structured_output_in_every_dialect(real, hub):
    class Colour(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        warm: bool

    schema = Colour.model_json_schema() | {"additionalProperties": False}
    parsed = real.openai.chat.completions.parse(model=MODEL, messages=QUESTION, response_format=Colour, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Colour)
    shaped = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    for text in (
        hub.chat_completion(QUESTION, response_format=shaped, seed=1).choices[0].message.content,
        hub.text_generation(PROMPT, grammar={"type": "json", "value": schema}),
        hub.text_generation(PROMPT, grammar={"type": "json_schema", "value": {"name": "colour", "schema": schema}}),
        real.post(
            "/generate", {"text": PROMPT, "sampling_params": {"json_schema": json.dumps(schema), "seed": 1}}
        ).json()["text"],
    ):
        Colour.model_validate_json(text)
    assert hub.text_generation(PROMPT, grammar={"type": "regex", "value": "[0-9]{4}"}).isdigit()


def test_tgis_watermark_is_the_ensembles(real, hub):
    marked = hub.text_generation(PROMPT, max_new_tokens=20, watermark=True, **SEEDED)
    assert marked == real.server.client.generate(PROMPT, max_tokens=20, watermark=True, **SEEDED).text
    assert marked != hub.text_generation(PROMPT, max_new_tokens=20, **SEEDED)


def test_tgis_other_routes(real, hub):
    spans = real.post("/tokenize", {"inputs": "Grüße aus Köln"}).json()
    assert [span["id"] for span in spans] == [
        token.id
        for token in real.server.client.generate("Grüße aus Köln", max_tokens=1, prompt_logprobs=True).prompt_tokens
    ]
    assert (spans[0]["start"], spans[-1]["stop"], spans[-1]["text"]) == (0, 14, "ln")
    assert len(real.post("/tokenize", {"inputs": "word " * 20000}).json()) > 8192
    info = real.get("/info").json()
    assert (info["model_id"], info["max_total_tokens"], len(info["model_sha"])) == (MODEL, 8192, 40)
    assert "bulkhead_generated_tokens_total" in real.get("/metrics").text
    with pytest.raises(ValidationError, match="max_new_tokens is 9000"):
        hub.text_generation(PROMPT, max_new_tokens=9000)


def test_tgis_own_client(real):
    script = """
        from text_generation import Client
        from text_generation.errors import ValidationError
        from text_generation.types import Message
        client = Client(url, timeout=120)
        whole = client.generate(prompt, max_new_tokens=20, decoder_input_details=True, top_n_tokens=3, **seeded)
        stream = list(client.generate_stream(prompt, max_new_tokens=20, top_n_tokens=3, **seeded))
        stopped = client.generate(counting, stop_sequences=[" 7"], return_full_text=True)
        cut = client.generate(prompt + counting, truncate=4, decoder_input_details=True, max_new_tokens=1)
        chat = client.chat([Message(**question[0])], max_tokens=20, **seeded)
        try:
            list(client.generate_stream(prompt, max_new_tokens=9000))
        except ValidationError as error:
            refusal = str(error)
        dumps = [one.model_dump(mode="json") for one in (whole, stopped, cut, chat, *stream)]
        result = [refusal, *dumps]
    """
    given = {"url": real.url, "prompt": PROMPT, "seeded": SEEDED, "counting": COUNTING, "question": QUESTION}
    refusal, whole, stopped, cut, chat, *stream = run_client(script, **given)
    assert whole["generated_text"] == real.server.client.generate(PROMPT, max_tokens=20, **SEEDED).text
    assert "".join(token["text"] for token in whole["details"]["prefill"]) == PROMPT
    assert [event["token"] for event in stream] == whole["details"]["tokens"]
    assert [event["top_tokens"] for event in stream] == whole["details"]["top_tokens"]
    assert [event["generated_text"] for event in stream] == [None] * 19 + [whole["generated_text"]]
    assert stream[-1]["details"] == {"finish_reason": "length", "generated_tokens": 20, "seed": 11}
    assert stopped["generated_text"] == COUNTING + " 5, 6, 7"
    assert (stopped["details"]["finish_reason"], stopped["details"]["seed"]) == ("stop_sequence", None)
    assert "".join(token["text"] for token in cut["details"]["prefill"]) == ", 4,"
    assert chat["choices"][0]["message"]["content"] == real.server.client.chat(QUESTION, max_tokens=20, **SEEDED).text
    assert "max_new_tokens is 9000" in refusal


def test_sglangs_frontend(real):
    script = """
        import sglang as sgl
        backend = sgl.RuntimeEndpoint(url)
        sgl.set_default_backend(backend)

        @sgl.function
        def capital(s, country):
            s += "Here are a few facts from an atlas. " * 8 + "The capital of " + country + " is"
            s += sgl.select("city", choices=[" Rome", " Paris", " Tokyo"])
            s += ". Its population is " + sgl.gen("people", regex="[0-9]{1,2} million")
            s += ". It is known for" + sgl.gen("fame", max_tokens=8, temperature=0, stop="\\\\n")

        states = capital.run_batch([{"country": name} for name in ("France", "Japan", "Italy")])
        rows = [[state[name] for name in ("city", "people", "fame")] + [state.text()] for state in states]
        cached = states[0].get_meta_info("fame")["cached_tokens"]
        streamed = "".join(capital.run(country="France", stream=True).text_iter())
        sgl.flush_cache()
        result = rows, cached, streamed, sgl.get_server_info()
    """
    rows, cached, streamed, info = run_client(script, url=real.url)
    assert [row[0] for row in rows] == [" Paris", " Tokyo", " Rome"]
    for _, people, fame, text in rows:
        assert people.removesuffix(" million").isdigit()
        assert fame == real.server.client.generate(text.removesuffix(fame), max_tokens=8, stop="\n").text
    assert cached >= 64
    assert "France is Paris. Its population is " in streamed
    assert info["context_length"] == 8192


def test_an_sglang_batch_has_each_prompts_own_parameters_and_flush_cache_forgets(real):
    body = {
        "text": [COUNTING, PROMPT * 10],
        "sampling_params": [{"temperature": 0, "stop": " 7"}, {"max_new_tokens": 3, "n": 2, "ignore_eos": True}],
        "return_logprob": True,
        "top_logprobs_num": 2,
    }
    stopped, one, other = real.post("/generate", body).json()
    assert (stopped["text"], stopped["meta_info"]["finish_reason"]) == (" 5, 6,", {"type": "stop", "matched": " 7"})
    assert other["meta_info"]["finish_reason"] == {"type": "length", "length": 3}
    assert [token for _, token, _ in one["meta_info"]["output_token_logprobs"]] == one["output_ids"]
    assert [len(top) for top in one["meta_info"]["output_top_logprobs"]] == [2] * 3
    assert {event["index"] for event in list(real.events(real.post("/generate", body | {"stream": True})))[:-1]} == {
        0,
        1,
        2,
    }

    def cached():
        again = {"text": PROMPT * 10, "sampling_params": {"max_new_tokens": 0}}
        return real.post("/generate", again).json()["meta_info"]["cached_tokens"]

    assert cached() == 64
    assert real.post("/flush_cache", b"").status_code == 200
    assert (cached(), cached()) == (0, 64)


def test_incident_408_a_first_sampled_request_for_code(real):
    parameters = {"max_new_tokens": 60, "temperature": 0.2, "top_p": 0.95, "do_sample": True, "details": True}
    found = real.post("/generate", {"inputs": "def print_hello_world():", "parameters": parameters}).json()
    assert "print" in found["generated_text"]


def test_incident_965_typical_p_near_one_with_four_stop_strings(real):
    parameters = {"temperature": 0.7, "top_k": 100, "top_p": 0.95, "typical_p": 0.999, "repetition_penalty": 1.1}
    parameters |= {"max_new_tokens": 1024, "stop": ["\nUser:", "<|endoftext|>", "\n\n", "</s>"], "details": True}

    def ask(seed):
        body = {"inputs": "User: What is the sea?\nAssistant:", "parameters": parameters | {"seed": seed}}
        return list(real.events(real.post("/generate_stream", body)))

    with ThreadPoolExecutor(4) as pool:
        for events in pool.map(ask, range(4)):
            assert [event["index"] for event in events] == list(range(1, events[-1]["details"]["generated_tokens"] + 1))
    assert real.server.metric("restarts_total") == 0


def test_incident_271_run_batch_with_a_shared_prefix_and_prompts_past_the_context(guarded):
    script = """
        import sglang as sgl
        sgl.set_default_backend(sgl.RuntimeEndpoint(url, api_key=key))

        @sgl.function
        def ask(s, words):
            s += "You may reproduce and distribute copies of the Work. " * 3 + "the " * words
            s += sgl.gen("answer", max_tokens=16, temperature=0, ignore_eos=True)

        states = ask.run_batch([{"words": words} for words in lengths], num_threads=6)
        result = [str(state.error()) if state.error() else state.get_meta_info("answer") for state in states]
    """
    lengths = [1, 30, 400, 60, 1000, 5] * 20
    outcomes = run_client(script, url=guarded.url, key=guarded.key, lengths=lengths)
    for words, outcome in zip(lengths, outcomes, strict=True):
        assert "the limit is 200" in outcome if words >= 400 else outcome["completion_tokens"] == 16
    assert any(outcome["cached_tokens"] for outcome in outcomes[::6])
    assert guarded.server.metric("restarts_total") == 0
