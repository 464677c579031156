"""The commands and clients, against what `bulkhead init` writes, on the stock tritonserver."""

import asyncio
import json
import subprocess
import sys

import pytest

from bulkhead import AsyncClient, Client, InvalidRequestError, UnavailableError
from testbed.perf_analyzer import run_perf_analyzer
from testbed.server import BULKHEAD, ROOT, Server, free_ports, wait_until


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("init")
    for flags in (["--model-id", tiny(), "--no-prefix-caching"], ["--model-id", tiny("gpt2"), "--name=other"]):
        subprocess.run([*BULKHEAD, "init", folder, "--device=cpu", *flags], check=True)
    with Server("--model-repository", folder / "model_repository", stock=True) as server:
        yield server


def run(server, command, *arguments, stdin=""):
    return subprocess.run(
        [*BULKHEAD, command, f"--url={server.url}", *arguments], input=stdin, capture_output=True, text=True
    )


def test_perf_analyzer_drives_it_and_every_token_is_really_generated(server, capfd):
    before = server.metric("generated_tokens_total")
    run_perf_analyzer(server.url, ["The same prompt. " * 20], 50, ["--concurrency-range=4", "--request-count=24"])
    assert "Request count: 24\n" in capfd.readouterr().out
    wait_until(lambda: server.metric("generated_tokens_total") - before == 24 * 50)
    assert server.metric("prefix_cache_hit_tokens_total") == 0


def test_two_llms_share_a_repository(server):
    with Client(server.url, "other_ensemble") as other:
        assert other.generate("Hello", max_tokens=9).text != server.client.generate("Hello", max_tokens=9).text
    assert server.metric("ready", model="other_llm") == 1


def test_generate_streams_what_the_client_gets(server):
    expected = server.client.generate("Hello", max_tokens=20, temperature=0.5, seed=3, min_tokens=20).text
    flags = [
        "--max-tokens=20",
        "--temperature=0.5",
        "--seed=3",
        '--parameters={"min_tokens": 20}',
        "--stop=a1",
        "--stop=b2",
    ]
    raw = subprocess.check_output([*BULKHEAD, "generate", f"--url={server.url}", "-", *flags], input=b"Hello")
    assert raw.decode() == expected + "\n"


def test_chat_keeps_the_conversation_until_it_is_reset(server):
    def answer(*turns):
        roles = ["user", "assistant", "user"]
        return server.client.chat(
            [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)], max_tokens=5
        ).text

    raw = subprocess.check_output(
        [*BULKHEAD, "chat", f"--url={server.url}", "--max-tokens=5"], input=b"Hi\n\nMore\n/reset\nMore\n"
    )
    assert raw.decode() == f"{answer('Hi')}\n{answer('Hi', answer('Hi'), 'More')}\n{answer('More')}\n"


def test_mistakes_get_one_line_and_status_1(server):
    for arguments, said in (
        (["Hi", "--top-p=2"], "top_p is '2'"),
        (["Hi", "--model=absent"], "absent"),
        ([], "give either"),
    ):
        done = run(server, "generate", *arguments)
        assert (done.returncode, done.stderr.count("\n"), said in done.stderr) == (1, 1, True), done.stderr
    with Client(f"127.0.0.1:{free_ports(1)[0]}") as nobody, pytest.raises(UnavailableError, match="bulkhead serve"):
        nobody.generate("Hi")


def test_the_async_client_streams_and_keeps_a_batch_s_order_and_errors(server):
    async def use():
        async with AsyncClient(server.url) as client:
            streamed = [part async for part in client.stream("Hello", max_tokens=9)]
            return streamed, await client.generate_batch(["Hello", [999], [5]], concurrency=2, max_tokens=9)

    streamed, (first, second, third) = asyncio.run(use())
    assert "".join(part.text for part in streamed) == first.text
    assert isinstance(second, InvalidRequestError)
    assert third.num_input_tokens == 1


def test_a_file_as_people_save_it_gives_each_row_its_answer_or_error(server, tmp_path):
    rows = [
        '{"id": "a", "prompt": "Hel\u2028lo"}',
        "",
        '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}',
        "{oops",
    ]
    (tmp_path / "in").write_bytes(
        "\r\n".join([*rows, '{"prompt": "x", "top_q": 1}', '"plain"', "7"]).encode("utf-8-sig")
    )
    done = run(server, "generate", "--input", tmp_path / "in", "--max-tokens=4", '--parameters={"ignore_eos": true}')
    results = {result["row"]: result for result in map(json.loads, done.stdout.split("\n")[:-1])}
    assert (results[1]["id"], results[1]["text"]) == ("a", server.client.generate("Hel\u2028lo", max_tokens=4).text)
    assert [results[row].get("num_output_tokens") for row in range(1, 7)] == [4, 2, None, None, 4, None]
    assert "top_q" in results[4]["error"]
    assert (done.returncode, "3 of 6 rows" in done.stderr) == (1, True)


def test_a_file_of_5000_rows_killed_midway_and_run_again_has_each_row_once(server, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"id": i, "prompt": f"Row {i}"}) + "\n" for i in range(5000)))
    arguments = ["--input", source, "--output", output, "--max-tokens=2"]
    with subprocess.Popen([*BULKHEAD, "generate", f"--url={server.url}", *arguments]) as first:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > 2000, 400)
        first.kill()
    output.write_bytes(output.read_bytes()[:-9])  # as a kill in mid-write leaves it
    assert output.read_bytes().count(b"\n") < 4999
    assert run(server, "generate", *arguments).returncode == 0
    saved = output.read_bytes()
    assert sorted(json.loads(line)["id"] for line in saved.splitlines()) == list(range(5000))

    assert "not a result of these requests" in run(server, "generate", *arguments, "--temperature=1").stderr
    assert "not a result of these requests" in run(server, "generate", "--input", source, "--output", source).stderr
    assert (output.read_bytes(), source.read_text().count("\n")) == (saved, 5000)


def test_the_demo_streams_an_answer_and_stops():
    done = subprocess.run([sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "water" in done.stdout.partition("?")[2]
