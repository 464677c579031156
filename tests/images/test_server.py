"""A LLaVA 1.6 whose language model GPTQModel wrote at 8 bits, in the real server at two ranks."""

import json
import queue
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from tritonclient import grpc

from bulkhead import InvalidRequestError
from testbed.checkpoints import VOCABULARY, prose
from testbed.llava import LlavaOracle, data_url, photos, picture, saved, with_layers_of, write_llava
from testbed.quantizers import dequantized
from testbed.server import BULKHEAD, Server, http

pytestmark = pytest.mark.timeout(1800)  # the first test installs GPTQModel

OPTIONS = {"max_tokens": 8, "temperature": 1.0, "seed": 1, "ignore_eos": True, "return_log_probs": True}
OPTIONS["logit_bias"] = {VOCABULARY: -100}
PNG = saved(picture(60, 40))


@pytest.fixture(scope="module")
def folders(quantized, tmp_path_factory):
    folder, gptq = tmp_path_factory.mktemp("llava"), quantized("gptq8")
    plain = write_llava(
        folder / "plain", "llava_next", transformers.AutoConfig.from_pretrained(gptq.with_name("source"))
    )
    return with_layers_of(plain, gptq, folder / "gptq"), with_layers_of(plain, dequantized(gptq), folder / "dense")


@pytest.fixture(scope="module")
def oracle(folders):
    return LlavaOracle(folders[1])


@pytest.fixture(scope="module")
def server(folders):
    with Server("--model-id", folders[0], "--num-shard", 2, "--max-batch-prefill-tokens", 29) as running:
        yield running


def assert_agrees(oracle, answer, prompt, files):
    inputs = oracle.inputs(prompt, files)
    assert answer.num_input_tokens == inputs["input_ids"].shape[1]
    assert oracle.error(inputs, answer.token_ids, answer.log_probs) < 1e-3


def test_concurrent_requests_with_one_and_several_images_agree(server, oracle):
    sizes = [[(56, 56)], [(300, 100)], [(30, 90), (64, 48)], [(20, 20), (100, 45), (45, 100)], []]
    requests = [
        ("the" + " work<image>" * len(each) + prose()[:60], [saved(picture(*s)) for s in each]) for each in sizes
    ]
    with ThreadPoolExecutor(len(requests)) as threads:
        answers = threads.map(lambda request: server.client.generate(request[0], image=request[1], **OPTIONS), requests)
        for answer, request in zip(answers, requests, strict=True):
            assert_agrees(oracle, answer, *request)


@pytest.mark.parametrize("name", ["JPEG turned by EXIF", "CMYK JPEG", "grey JPEG", "PNG with alpha", "WebP"])
def test_a_photo_in_a_chat_agrees(server, oracle, name):
    file, words = photos()[name][0], {"type": "text", "text": "what is this work"}
    content = [{"type": "image_url", "image_url": {"url": data_url(file)}}, words]
    answer = server.client.chat([{"role": "user", "content": content}], **OPTIONS)
    assert_agrees(oracle, answer, [{"role": "user", "content": [{"type": "image"}, words]}], [file])


def test_a_photo_larger_than_any_text_is_taken(server):
    file = saved(picture(2000, 1200), "BMP")
    content = [{"type": "image_url", "image_url": {"url": data_url(file)}}]
    assert len(data_url(file)) > 8 * 2**20
    assert server.client.chat([{"role": "user", "content": content}], **OPTIONS).finish_reason == "length"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stream_goes_on_unchanged_across_a_killed_worker(server, oracle, rank):
    files, prompt = [saved(picture(70, 33, rank)), PNG], "<image> the <image> work"
    options, restarts = OPTIONS | {"image": files, "max_tokens": 600}, server.metric("restarts_total")
    worker = server.worker(rank)
    stream = server.client.stream(prompt, **options)
    tokens = next(stream).tokens
    worker.kill()
    tokens += [token for part in stream for token in part.tokens]
    assert server.metric("restarts_total") == restarts + 1
    again = server.client.generate(prompt, **options)
    assert tokens == again.tokens
    assert_agrees(oracle, again, prompt, files)


def test_the_same_text_with_another_image_is_not_cached_past_it(server):
    prompt = prose()[500:600] + "<image>" + prose()[:200]
    first, other, again = (
        server.client.generate(prompt, image=saved(picture(56, 56, n)), **OPTIONS) for n in (5, 6, 5)
    )
    before = server.client.generate(prose()[500:600], max_tokens=1).num_input_tokens
    assert other.cached_tokens == before // 32 * 32
    assert again.cached_tokens == (again.num_input_tokens - 1) // 32 * 32
    assert again.tokens == first.tokens != other.tokens


def call_llm(server, ids, files):
    arrays = {"input_ids": np.array([ids], np.int32), "image": np.array([files], object)}
    arrays["sampling_parameters"] = np.array([[json.dumps(OPTIONS | {"stream": False}).encode()]], object)
    inputs = [grpc.InferInput(n, a.shape, "BYTES" if a.dtype == object else "INT32") for n, a in arrays.items()]
    outcomes = queue.Queue()
    with grpc.InferenceServerClient(server.url) as client:
        client.start_stream(lambda result, error: outcomes.put(error or result))
        client.async_stream_infer(
            "llm", [i.set_data_from_numpy(a) for i, a in zip(inputs, arrays.values(), strict=True)]
        )
        return outcomes.get(timeout=120)


def test_llm_takes_the_ids_of_transformers_processor_and_trusts_nothing(server, oracle):
    ids, restarts = oracle.inputs("<image> work", [PNG])["input_ids"][0].tolist(), server.metric("restarts_total")
    expected = server.client.generate("<image> work", image=PNG, **OPTIONS).token_ids
    assert "image 0 is corrupt" in call_llm(server, ids, [PNG[:200]]).message()
    for wrong in (ids[2:], [*ids, VOCABULARY], [5]):
        assert "times in a row" in call_llm(server, wrong, [PNG]).message()
    assert call_llm(server, ids, [PNG]).as_numpy("output_ids").flatten().tolist() == expected
    assert server.metric("restarts_total") == restarts


def test_a_corrupt_image_fails_only_its_own_request(server):
    alone = server.client.generate("work", image=PNG, **OPTIONS | {"max_tokens": 200})
    stream = server.client.stream("work", image=PNG, **OPTIONS | {"max_tokens": 200})
    tokens = next(stream).tokens
    with pytest.raises(InvalidRequestError, match="image 1 is corrupt"):
        server.client.generate("work", image=[PNG, PNG[:200]])
    assert tokens + [token for part in stream for token in part.tokens] == alone.tokens
    server.wait_idle()


def test_the_command_line_and_tritons_http_take_an_image(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    expected = server.client.generate("work", image=tmp_path / "a.png", max_tokens=8).text
    assert expected != server.client.generate("work", max_tokens=8).text
    command = [*BULKHEAD, "generate", "work", "--image", tmp_path / "a.png", "--max-tokens", "8", "--url", server.url]
    assert subprocess.run(command, capture_output=True, check=True).stdout.decode() == expected + "\n"
    body = {"text_input": "work", "image": data_url(PNG), "max_tokens": 8, "exclude_input_in_output": True}
    _, events = http(f"{server.http}/v2/models/ensemble/generate_stream", json.dumps(body).encode())
    assert json.loads(events.removeprefix("data: "))["text_output"] == expected


def test_each_dialect_of_the_gateway_takes_an_image(server):
    def post(path, **body):
        status, text = http(server.gateway + path, json.dumps(body).encode())
        assert status == 200, text
        return json.loads(text)

    url, expected = data_url(PNG), server.client.generate("the <image> work", image=PNG, max_tokens=8).text
    tgi = post("/generate", inputs=f"the ![]({url}) work", parameters={"max_new_tokens": 8})
    greedy = {"max_new_tokens": 8, "temperature": 0}
    sglang = post("/generate", text="the <image> work", image_data=url, sampling_params=greedy)
    assert tgi["generated_text"] == sglang["text"] == expected

    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    chat = post("/v1/chat/completions", model="tgi", messages=messages, max_tokens=8, temperature=0)
    assert chat["choices"][0]["message"]["content"] == server.client.chat(messages, max_tokens=8).text
