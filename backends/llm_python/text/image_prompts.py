"""Gives a request's images their places in its prompt: first one placeholder each, and then all their tokens."""

from collections.abc import Sequence
from typing import Any

from llm_python.contract.admission import check_images, too_long
from llm_python.contract.errors import InvalidRequestError, quote
from llm_python.contract.limits import Limits
from llm_python.text.image_layout import ImageLayout
from llm_python.text.images import decode, file_of
from llm_python.text.template import parts_of

Images = tuple[bytes, ...]


def take_images(messages: Any, given: Images, placeholder: str) -> tuple[Any, Images]:
    """The messages with a bare `image` part for each `image_url` part, and all images in order.

    Images of the `image` input that nothing points to open the last message. What is malformed is left to the template.
    """
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
        return messages, given
    found: list[bytes] = []

    def bare(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") != "image_url":
            return part
        source = part.get("image_url")
        url = source.get("url") if isinstance(source, dict) else source
        if not isinstance(url, str):
            raise InvalidRequestError(f"image {len(found)} is {quote(part)}: its image_url should have a url")
        found.append(url.encode(errors="replace"))
        return {"type": "image"}

    messages = [
        m | {"content": [*map(bare, m["content"])]} if isinstance(m.get("content"), list) else m for m in messages
    ]
    if found and given:
        raise InvalidRequestError("there are images both in the messages and in image; send them all in one way")
    if given and not any(_points_to_image(part, placeholder) for message in messages for part in parts_of(message)):
        messages[-1] = messages[-1] | {"content": [{"type": "image"}] * len(given) + parts_of(messages[-1])}
    return messages, given or tuple(found)


def _points_to_image(part: Any, placeholder: str) -> bool:
    return isinstance(part, dict) and (part.get("type") == "image" or placeholder in str(part.get("text")))


def with_placeholders(text: str, images: Images, placeholder: str) -> str:
    """Unless the text says where they go, the images come first."""
    return text if placeholder in text else f"{placeholder}\n" * len(images) + text


def expand(ids: Sequence[int], images: Images, layout: ImageLayout, limits: Limits) -> tuple[list[int], Images]:
    """The ids with each placeholder repeated for all its image's tokens, and the images' files, known to decode."""
    files = tuple(file_of(image, number) for number, image in enumerate(images))
    check_images(files, limits)
    places = [position for position, token in enumerate(ids) if token == layout.token]
    if len(places) != len(files):
        raise InvalidRequestError(
            f"the prompt has {layout.placeholder} {len(places)} time(s), and there are {len(files)} image(s): "
            "each image needs one"
        )
    expanded = list(ids[: places[0]])
    for number, (file, place, end) in enumerate(zip(files, places, [*places[1:], len(ids)], strict=True)):
        expanded += [layout.token] * layout.tokens(*decode(file, number).size) + list(ids[place + 1 : end])
        if len(expanded) - places[0] > limits.max_input_tokens:  # no more need be decoded, whatever is truncated
            raise too_long(f"with its images at least {len(expanded)}", limits)
    return expanded, files
