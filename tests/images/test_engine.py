"""LLaVA in the engine, against transformers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from llm_python.contract.jobs import Job, Sampling
from testbed.checkpoints import VOCABULARY, prose
from testbed.engine import LocalEngine, engine
from testbed.llava import LlavaOracle, picture, saved
from testbed.server import ROOT

SAMPLED = Sampling(seed=1, temperature=1.0, log_probs=True, logit_bias={VOCABULARY: -100})
SIZES = [[(56, 56)], [(90, 20), (25, 80)], [(3, 3), (1, 1), (200, 1), (47, 31)], []]


def request(oracle, sizes, seed=0, opening="the", tokens=8):
    files = tuple(saved(picture(*size, seed)) for size in sizes)
    inputs = oracle.inputs(opening + "<image>" * len(files) + prose()[:100], files)
    return inputs, Job(inputs["input_ids"][0].tolist(), tokens, SAMPLED, images=files)


@pytest.mark.parametrize(("kind", "ranks"), [("llava", 1), ("llava_next", 1), ("llava_next", 3)])
def test_a_batch_of_images_agrees(llava, kind, ranks):
    oracle = LlavaOracle(llava(kind))
    inputs, jobs = zip(*(request(oracle, sizes) for sizes in SIZES), strict=True)
    with engine(llava(kind), ranks, max_batch_prefill_tokens=23) as runner:
        for given, tokens in zip(inputs, runner.run(jobs), strict=True):
            assert oracle.error(given, [t.id for t in tokens], [t.log_prob for t in tokens]) < 1e-3


def test_the_comparison_notices_another_image(llava):
    oracle = LlavaOracle(llava())
    (tokens,) = LocalEngine(llava()).run([request(oracle, SIZES[1], seed=0)[1]])
    assert (
        oracle.error(request(oracle, SIZES[1], seed=1)[0], [t.id for t in tokens], [t.log_prob for t in tokens]) > 0.02
    )


def test_answers_do_not_depend_on_the_batch_the_chunks_or_preemption(llava):
    oracle = LlavaOracle(llava())
    jobs = [request(oracle, SIZES[seed % 2], seed, tokens=250)[1] for seed in range(12)]
    alone = LocalEngine(llava(), no_prefix_caching=True)
    crowded = LocalEngine(llava(), max_batch_prefill_tokens=17, max_batch_total_tokens=512)
    assert crowded.run(jobs) == [alone.run([job])[0] for job in jobs]
    assert crowded.totals.preemptions
    assert not crowded.loop.gallery._tiles


def test_the_prefix_cache_knows_an_image_by_its_content(llava):
    oracle, runner = LlavaOracle(llava()), LocalEngine(llava())
    first, other = (request(oracle, [(56, 56)], seed, opening=prose()[:150])[1] for seed in (0, 1))
    blind = Job(first.prompt, 8, SAMPLED)
    assert first.prompt == other.prompt
    before_image, whole = (length // 32 * 32 for length in (first.prompt.index(VOCABULARY), len(first.prompt) - 1))
    assert 0 < before_image < whole

    answers = runner.run([first])
    for job, cached in ((other, before_image), (blind, before_image), (first, whole)):
        runner.totals.prefix_cache_hit_tokens = 0
        answers += runner.run([job])
        assert runner.totals.prefix_cache_hit_tokens == cached
    assert answers[0] == answers[3] != answers[1]
    assert answers[1] == LocalEngine(llava()).run([other])[0]


def test_a_job_closed_while_its_image_is_decoded_leaves_nothing(llava):
    loop, job = LocalEngine(llava()).loop, request(LlavaOracle(llava()), [(56, 56)])[1]
    with torch.inference_mode():
        for steps in range(3):
            loop.submit(steps, job)
            for _ in range(steps):
                loop.step()
            loop.close(steps)
            assert loop.step() == []
            assert not (loop.busy or loop.gallery._tiles or loop.scheduler.pool.used)


def test_padding_a_thin_image_to_a_square_keeps_within_the_limit_on_pixels(llava, tmp_path, monkeypatch):
    path = shutil.copytree(llava("llava"), tmp_path / "model") / "processor_config.json"
    config = json.loads(path.read_text())
    config["image_processor"]["do_pad"] = True
    path.write_text(json.dumps(config))
    vision, squares = LocalEngine(path.parent).runner.vision, []
    resize = vision._processor.resize
    monkeypatch.setattr("llm_python.models.vision.MAX_IMAGE_PIXELS", 100 * 100)
    monkeypatch.setattr(vision._processor, "resize", lambda **to: squares.append(to["image"].shape) or resize(**to))
    for size in ((90, 20), (1000, 10)):
        vision.tiles(picture(*size))
    assert squares == [(3, 90, 90), (3, 100, 100)]


def test_a_worker_of_a_text_model_does_not_import_transformers(tiny):
    LocalEngine(tiny())  # so that its record exists
    code = f"import sys, testbed.engine as e; e.LocalEngine('{tiny()}'); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
