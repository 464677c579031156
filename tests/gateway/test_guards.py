"""The key, the limits, and the shape of errors."""

import os
import re
import subprocess
import sys

import openai
import pytest
import requests

HELLO = [{"role": "user", "content": "Hello"}]
OPENAI, TGI, SGLANG = {"message", "type", "param", "code"}, {"error", "error_type"}, {"message"}
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    # A random name or a message without content would end nearly every OpenAI request at its first check.
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"
    if isinstance(case.body, dict) and isinstance(case.body.get("messages"), list):
        for message in case.body["messages"]:
            if isinstance(message, dict) and message.get("content") is None:
                message["content"] = "Hello"
"""


def cause(response, shape):
    found = response.json()
    assert set(found if shape is TGI else found["error"]) == shape
    return found["error"] if shape is TGI else found["error"]["message"]


def tgi(**parameters):
    return {"inputs": "Hello", "parameters": parameters}


def sglang(**parameters):
    return {"text": "Hello", "sampling_params": parameters}


@pytest.mark.parametrize(
    ("path", "body", "status", "shape", "said"),
    [
        ("/generate", tgi(top_p=1.5), 422, TGI, "top_p is 1.5"),
        ("/generate", tgi(temperature=float("nan")), 422, TGI, "temperature is nan"),
        ("/generate", tgi(top_k=0.01), 422, TGI, "top_k is 0.01"),
        ("/generate", tgi(seed=2**64), 422, TGI, "seed is 18446744073709551616"),
        ("/generate", tgi(top_n_tokens=10**6), 422, TGI, "top_n_tokens is 1000000.*64"),
        ("/generate", tgi(max_new_tokens=0), 422, TGI, "max_new_tokens is 0"),
        ("/generate", tgi(temprature=1), 422, TGI, "unknown field 'parameters.temprature'"),
        ("/generate", tgi(adapter_id="lora"), 422, TGI, "adapter_id"),
        ("/generate", tgi(grammar={"type": "regex", "value": "("}), 422, TGI, "regex cannot be used"),
        ("/generate", {"inputs": "the " * 300}, 422, TGI, "the limit is 200"),
        ("/generate", b'{"inputs": "\\ud800"}', 422, TGI, "not valid JSON"),
        ("/generate", b"[" * 5000, 422, TGI, "not valid JSON"),
        ("/generate", b"\xff", 422, TGI, "not valid JSON"),
        ("/", b" " * 100001, 413, TGI, "100001 bytes: the limit is 100000"),
        ("/nowhere", {}, 404, TGI, "not found"),
        ("/info", {}, 405, TGI, "method not allowed"),
        ("/generate", sglang(max_new_tokens=-1), 400, SGLANG, "max_new_tokens is -1"),
        ("/generate", sglang(stop_regex=["a"]), 400, SGLANG, "stop_regex"),
        ("/generate", {"input_ids": [[5], [401]]}, 400, SGLANG, "token id 401"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{}]}, 400, SGLANG, "needs 2"),
        ("/v1/completions", {"prompt": "a", "n": 0}, 400, OPENAI, "n is 0"),
        ("/v1/completions", {"prompt": ["a"] * 257, "stream": True}, 400, OPENAI, "at most 256 items"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400, OPENAI, "suffix"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, OPENAI, "this server has 'tiny'"),
        (
            "/v1/chat/completions",
            {"messages": HELLO, "max_tokens": 999, "stream": True},
            400,
            OPENAI,
            "max_tokens is 999",
        ),
        ("/v1/chat/completions", {"messages": HELLO, "logit_bias": {"-1": 1}}, 400, OPENAI, "token id -1"),
        ("/v1/chat/completions", {"messages": HELLO, "store": True}, 400, OPENAI, "store"),
        (
            "/v1/chat/completions",
            {"messages": HELLO, "tools": [{"function": {"name": "f"}}]},
            400,
            OPENAI,
            "Qwen, Llama",
        ),
        ("/v1/chat/completions", {"messages": [{"role": "tool", "content": ""}]}, 400, OPENAI, "no tools"),
        ("/v1/embeddings", {}, 404, OPENAI, "not found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_error_has_its_dialects_shape_and_status_and_names_the_cause(guarded, path, body, status, shape, said):
    response = guarded.post(path, body)
    assert response.status_code == status
    assert re.search(said, cause(response, shape))


def test_tgi_refuses_a_stream_with_an_event(guarded):
    response = guarded.post("/generate_stream", tgi(best_of=2))
    assert response.status_code == 200
    assert [event["error_type"] for event in guarded.events(response)] == ["validation"]


def test_a_body_of_unknown_length_is_held_to_the_limit(guarded):
    response = requests.post(guarded.url, data=iter([b" " * 60000] * 2), headers=guarded.headers)
    assert response.status_code == 413


def test_without_the_key_only_health_answers(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    assert len(paths) > 15
    assert "/openapi.json" in guarded.get("/docs").text
    routes = [(method, path) for path in paths for method in paths[path]]
    for method, path in [*routes, ("get", "/docs"), ("get", "/openapi.json"), ("get", "/nowhere")]:
        for key in ("", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            response = requests.request(method, guarded.url + path, headers={"Authorization": key})
            assert response.status_code == (200 if path.startswith("/health") else 401), path
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="wrong").models.list()
    assert [model.id for model in guarded.openai.models.list()] == [guarded.openai.models.retrieve("tiny").id]
    assert "sesame" not in guarded.server.log


def test_only_the_origins_that_were_named_may_call_from_a_browser(guarded):
    def allowed(gateway, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return requests.options(f"{gateway.url}/generate", headers=headers).headers.get("access-control-allow-origin")

    assert allowed(guarded, "https://app.example") == "https://app.example"
    assert allowed(guarded, "https://other.example") is None
    form = requests.post(
        guarded.url, data='{"inputs": "a"}', headers={"Origin": "https://a.example", **guarded.headers}
    )
    assert form.status_code == 415


def test_a_requests_id_is_in_its_answer_and_the_log_and_its_text_is_not(guarded):
    def ask(identifier):
        return guarded.openai.completions.create(
            model="tiny", prompt="a secret", extra_headers={"X-Request-Id": identifier}
        )

    assert (ask("trace-1").id, ask("trace-2")._request_id) == ("cmpl-trace-1", "trace-2")
    assert re.fullmatch("cmpl-[0-9a-f]{24}", ask("two words").id)
    guarded.get("/v1/models/a secret")
    guarded.post("/a secret", tgi(top_p="a secret"))
    guarded.get("/info")
    assert "trace-1 /v1/completions 200 in" in guarded.server.log
    assert "secret" not in guarded.server.log


def test_chat_and_tgi_default_to_the_room_that_is_left(guarded):
    chat = guarded.openai.chat.completions.create(model="tiny", messages=HELLO, extra_body={"ignore_eos": True})
    assert chat.usage.total_tokens == 256


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(guarded, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    flags = ["--checks", checks, "--max-examples=40", "--generation-deterministic", "--phases=coverage,fuzzing"]
    flags += ["--header=Authorization: Bearer sesame", "--suppress-health-check=all", "--request-timeout=120"]
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    (tmp_path / "hooks.py").write_text(HOOKS)
    run = subprocess.run(
        [*command, f"{guarded.url}/openapi.json", *flags],
        cwd=tmp_path,
        env=os.environ | {"SCHEMATHESIS_HOOKS": str(tmp_path / "hooks.py")},
        capture_output=True,
        text=True,
    )
    print(run.stdout[-6000:])
    assert run.returncode == 0, run.stderr
    assert "the gateway failed" not in guarded.server.log
    guarded.server.wait_idle()
