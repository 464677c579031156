import base64

import openai
import pytest
from huggingface_hub import InferenceClient

from testbed.llava import data_url, picture, saved, write_llava
from testbed.server import Server

FILE, OTHER = (saved(picture(40, 30, seed)) for seed in (0, 1))


def test_an_image_reaches_the_model_in_every_dialect_and_no_url_is_fetched(tmp_path, reach):
    def messages(url):
        parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, {"type": "text", "text": "What?"}]
        return [{"role": "user", "content": parts}]

    with Server("--model-id", write_llava(tmp_path, "llava")) as server:
        gateway, greedy = reach(server), {"max_tokens": 20, "temperature": 0}
        expected, other = (
            server.client.generate("See <image> now", image=[file], **greedy).text for file in (FILE, OTHER)
        )
        assert expected != other
        hub = InferenceClient(base_url=gateway.url, api_key="unused")
        assert hub.text_generation(f"See ![]({data_url(FILE)}) now", max_new_tokens=20) == expected
        body = {"text": ["See <image> now"] * 2, "sampling_params": {"max_new_tokens": 20, "temperature": 0}}
        body["image_data"] = [base64.b64encode(FILE).decode(), data_url(OTHER)]
        assert [answer["text"] for answer in gateway.post("/generate", body).json()] == [expected, other]

        chat = gateway.openai.chat.completions.create
        (choice,) = chat(model="tgi", messages=messages(data_url(FILE)), **greedy).choices
        assert choice.message.content == server.client.chat(messages(data_url(FILE)), **greedy).text
        with pytest.raises(openai.BadRequestError, match="URL"):
            chat(model="tgi", messages=messages(f"{gateway.url}/health"), **greedy)
