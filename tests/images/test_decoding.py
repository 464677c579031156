"""Files as people send them, and the prompts that they make."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image

from llm_python.contract.admission import check_room_for_images
from llm_python.contract.errors import InvalidRequestError, OverloadedError
from llm_python.contract.jobs import Job
from llm_python.contract.options import Options
from llm_python.contract.settings import Settings
from llm_python.models.resolve import resolve
from llm_python.text.image_layout import ImageLayout
from llm_python.text.images import decode, file_of
from llm_python.text.prompts import Preparer
from llm_python.text.record import limits_of, read_record
from testbed.checkpoints import CHAT_TEMPLATE, VOCABULARY
from testbed.llava import LlavaOracle, data_url, photos, picture, saved

PNG = saved(picture(40, 30))
PART = {"type": "image_url", "image_url": {"url": data_url(PNG)}}


def preparer(folder, template=None):
    record = resolve(str(folder), None, False)
    return Preparer(record, template, limits_of(read_record(record), Settings()))


def prepare(folder, prompt, template=None, **options):
    if not isinstance(prompt, str):
        prompt, options = json.dumps(prompt), options | {"prompt_format": "messages"}
    return preparer(folder, template).prepare(prompt.encode(), Options(**options))


@pytest.mark.parametrize("name", photos())
def test_a_photo_looks_as_a_viewer_shows_it(name):
    file, shown = photos()[name]
    decoded = decode(file, 0)
    assert (decoded.mode, decoded.size) == ("RGB", shown.size)
    assert np.abs(np.asarray(decoded, float) - np.asarray(shown, float)).mean() < 4


def claiming(width, height):
    """A PNG whose header promises that size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (PNG[: len(PNG) // 2], "image 3 is corrupt"),
        (saved(picture(40, 30), "JPEG")[:-200], "image 3 is corrupt"),
        (claiming(12000, 12000), "12000 by 12000 pixels: the limit is 120000000"),
        (claiming(50000, 50000), "image 3 has too many pixels: the limit is 120000000"),
        (saved(picture(1, 201)), "at most 200 times the other"),
        (saved(picture(9, 9), "TIFF"), "should be a JPEG, PNG"),
        (b"https://example.invalid/cat.png", "fetches no URL and opens no path"),
        (b"data:image/png;base64,%%%", "not a valid data URL"),
        (b"data:image/png,abc", "does not say base64"),
    ],
    ids=["cut PNG", "cut JPEG", "large", "huge", "thin", "TIFF", "URL", "bad base64", "no base64"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_is_no_usable_image_is_refused_with_the_cause(given, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        decode(file_of(given, 3), 3)


def test_a_small_gif_that_claims_a_huge_frame_is_refused_before_that_is_filled(monkeypatch):
    size, filled = struct.pack("<HH", 65535, 65535), []
    cleared_afterwards = b"!\xf9\x04\x08" + bytes(4)
    file = b"GIF89a" + size + bytes(3) + cleared_afterwards + b"," + bytes(4) + size + b"\0\x02\0;"
    monkeypatch.setattr(Image.core, "fill", lambda *arguments: filled.append(arguments))
    with pytest.raises(InvalidRequestError, match="the limit is 120000000"):
        decode(file, 0)
    assert not filled


def test_a_photo_is_turned_though_another_of_its_tags_has_the_wrong_type():
    orientation, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert decode(saved(picture(40, 30), "JPEG", exif=exif, dpi=(72, 72)), 0).size == (30, 40)


def test_a_data_url_may_be_wrapped_in_lines():
    assert file_of(b"DATA:image/png;base64," + base64.encodebytes(PNG), 0) == PNG


def test_tokens_are_counted_as_transformers_counts_them_at_the_real_models_sizes(llava):
    canvases = transformers.LlavaNextConfig().image_grid_pinpoints
    processor = LlavaOracle(llava()).processor
    processor.patch_size, processor.image_processor.image_grid_pinpoints = 14, canvases
    layout = ImageLayout(0, "", 336, 24, tuple(map(tuple, canvases)))
    sizes = [*np.random.default_rng(0).integers(20, 4000, (3000, 2)).tolist(), (4032, 3024), (336, 336), (1008, 336)]
    for width, height in sizes:
        assert layout.tokens(width, height) == processor._get_number_of_features(height, width, 336, 336) - 1


@pytest.mark.parametrize("kind", ["llava", "llava_next"])
def test_prompts_are_those_of_transformers(llava, kind):
    oracle, other = LlavaOracle(llava(kind)), saved(picture(20, 70), "WEBP")

    def theirs(prompt, files):
        return oracle.inputs(prompt, files)["input_ids"][0].tolist()

    text = "the <image> and<image>"
    assert prepare(llava(kind), text, image=[PNG, data_url(other)]).ids == theirs(text, [PNG, other])
    assert prepare(llava(kind), "work", image=PNG).ids == theirs("<image>\nwork", [PNG])
    words = {"type": "text", "text": "work"}
    bare = [{"role": "user", "content": [{"type": "image"}, words]}]
    by_url = prepare(llava(kind), [{"role": "user", "content": [PART, words]}])
    assert (by_url.ids, by_url.images) == (theirs(bare, [PNG]), (PNG,))
    assert prepare(llava(kind), [{"role": "user", "content": "work"}], image=PNG).ids == by_url.ids
    assert prepare(llava(kind), bare, image=PNG).ids == by_url.ids


def test_a_template_for_plain_text_gets_the_placeholder_in_its_text(llava):
    messages = [{"role": "user", "content": [PART, {"type": "text", "text": "work"}]}]
    prepared = prepare(llava(), messages, CHAT_TEMPLATE)
    assert prepared.echo.startswith("<s>[user] <image>\nwork")
    assert prepared.ids.count(1) == 1
    assert prepared.ids.count(VOCABULARY) > 16


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("<image><image>", {"image": PNG}, r"<image> 2 time\(s\), and there are 1 image"),
        ("work", {"image": [PNG] * 65}, "65 images: the limit is 64"),
        ("work", {"image": PNG + bytes(32 * 2**20)}, "bytes: the limit is 33554432"),
        ("work", {"image": [saved(picture(56, 56))] * 30}, "with its images at least .* the limit is 2047"),
        ("work", {"image": PNG, "truncate": 9}, "would cut an image"),
        ([{"role": "user", "content": [PART]}], {"image": PNG}, "all in one way"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "should have a url"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "takes only text and image_url"),
    ],
    ids=["count", "many", "large", "long", "truncated", "two ways", "no url", "audio"],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(llava, prompt, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prepare(llava(), prompt, **options)


def test_a_path_is_not_opened(llava, tmp_path):
    Image.open(io.BytesIO(PNG)).save(tmp_path / "a.png")
    with pytest.raises(InvalidRequestError, match="opens no path"):
        prepare(llava(), "work", image=str(tmp_path / "a.png"))


def test_a_model_without_a_tower_refuses_images(tiny):
    for prompt, options in (("work", {"image": PNG}), ([{"role": "user", "content": [PART]}], {})):
        with pytest.raises(InvalidRequestError, match="takes only text"):
            prepare(tiny(), prompt, **options)


def test_the_images_of_open_sequences_are_bounded():
    job = Job([1], 1, images=(bytes(2**24),))
    check_room_for_images([job] * 63, [job])
    check_room_for_images([job] * 64, [Job([1], 1)])
    with pytest.raises(OverloadedError):
        check_room_for_images([job] * 64, [job])
    with pytest.raises(InvalidRequestError, match="the limit is 1073741824"):
        check_room_for_images([], [job] * 65)
