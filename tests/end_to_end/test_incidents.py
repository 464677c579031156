"""The five public incidents that Bulkhead exists to prevent; docs/reliability.md tells each."""

import contextlib
import random
import subprocess

import pytest

from bulkhead import InvalidRequestError
from testbed.checkpoints import Oracle
from testbed.server import BULKHEAD, ROOT, http, wait_until
from testbed.streams import Background, seeded, undisturbed


def test_tgi_408_an_unusable_gpu_stops_the_start_and_the_cpu_is_only_taken_when_asked_for(serve):
    with contextlib.closing(serve("--device=auto", "--gpu-ids=0", env={"CUDA_VISIBLE_DEVICES": ""})) as server:
        wait_until(lambda: server.process.poll() is not None or http(f"{server.gateway}/health")[0] == 200)
        assert server.process.poll() == 1
        assert "set device to cpu" in server.log
        assert "loading weights" not in server.log
    with serve(family="gpt2") as server:
        first = server.client.generate("def main():", temperature=0.2, top_p=0.95, max_tokens=20, ignore_eos=True)
        assert (first.num_output_tokens, server.metric("restarts_total")) == (20, 0)


def test_tgi_965_typical_p_near_one_harms_neither_its_request_nor_the_next(serve):
    filters = {"temperature": 0.7, "top_k": 100, "top_p": 0.95, "repetition_penalty": 1.1}
    stops = ["\nUser:", "<|endoftext|>", "\nHuman:", "\n###"]
    with serve(pause=0) as server:
        for typical_p in (0.999, 0.99999999):
            options = filters | {
                "typical_p": typical_p,
                "stop": stops,
                "max_tokens": 1024,
                "ignore_eos": True,
                "seed": 0,
            }
            answers = server.client.generate_batch([f"Question {i}" for i in range(8)], **options)
            assert [answer.num_output_tokens for answer in answers] == [1024] * 8
        assert server.metric("restarts_total") == 0


def test_sglang_271_cached_batches_with_overlong_prompts_leave_both_ranks_up(serve):
    chance, prefix = random.Random(0), list(range(10, 110))
    lengths = [0, 1, 27, 28, 29, 155, 156, 157, 400] * 2
    prompts = [prefix + [chance.randrange(390) for _ in range(length)] for length in lengths]
    with serve("--num-shard=2", "--max-total-tokens=256", "--max-batch-total-tokens=512", pause=0) as server:
        together = server.client.generate_batch(prompts, ignore_eos=True)
        for prompt, answer in zip(prompts, together, strict=True):
            if len(prompt) > 255:
                assert isinstance(answer, InvalidRequestError)
                assert f"{len(prompt)} tokens: the limit is 255" in str(answer)
            else:
                assert len(prompt) + answer.num_output_tokens == 256
        assert together[2].tokens == server.client.generate(prompts[2], ignore_eos=True).tokens
        server.wait_idle()
        assert server.metric("prefix_cache_hit_tokens_total") > 0
        assert server.metric("restarts_total") == 0


def test_tgi_2915_kernels_that_crash_differ_or_hang_are_replaced_visibly(serve, tiny, tmp_path):
    faults = {
        "FAULTY_TRIAL": "Linear=crash,Norm=differ,activate=hang",
        "BULKHEAD_CACHE": str(tmp_path),
    }  # no known pass
    with serve("--step-timeout=8", env=faults) as server:
        wait_until(lambda: "may differ by rounding" in " ".join(server.log.split()))
        assert "the Linear kernel is replaced by the reference: its trial was ended by SIGSEGV" in server.log
        assert "the Norm kernel is replaced by the reference: it differs" in server.log
        assert "the activate kernel is replaced by the reference: its trial hung" in server.log
        _, ids, log_probs = undisturbed(server.client, [5, 6, 7], **seeded(1, 20))
    assert Oracle(tiny()).errors([5, 6, 7], ids, log_probs).max() < 1e-3


def test_fastertransformer_135_gpt_neox_on_four_ranks_streams_past_a_killed_rank(serve, tiny):
    with serve("--num-shard=4", family="gpt_neox") as server:
        expected, victim = undisturbed(server.client, [5, 6, 7], **seeded(1, 700)), server.worker(2)
        stream = Background(server.client, [5, 6, 7], **seeded(1, 700))
        stream.wait_for(180)
        victim.kill()
        assert stream.answer() == expected
        assert server.metric("restarts_total") == 1
    assert Oracle(tiny("gpt_neox")).errors([5, 6, 7], *expected[1:]).max() < 1e-3


@pytest.mark.parametrize(
    ("fault", "status", "said"), [("", 0, "All checks passed"), ("Norm=differ", 1, "Norm kernel is replaced")]
)
def test_the_doctor_checks_afresh(tiny, monkeypatch, fault, status, said):
    monkeypatch.setenv("FAULTY_TRIAL", fault)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = ["--model-id", tiny("qwen2"), "--device=cpu", "--num-shard=2", "--kernels=testbed.faulty_kernels"]
    run = subprocess.run([*BULKHEAD, "doctor", *flags], capture_output=True, text=True)
    assert (run.returncode, said in run.stderr) == (status, True), run.stderr
