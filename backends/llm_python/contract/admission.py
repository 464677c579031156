"""The one validator: holds a tokenised request to the model's limits, and turns it into the engine's jobs."""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Sequence

from llm_python.contract.errors import InvalidRequestError, OverloadedError, quote
from llm_python.contract.jobs import Job, Sampling
from llm_python.contract.limits import (
    MAX_ALTERNATIVES_HELD,
    MAX_IMAGE_BYTES,
    MAX_IMAGES,
    MAX_LISTED_IN_ALL,
    MAX_LISTED_TOKENS,
    MAX_OPEN_IMAGE_BYTES,
    Limits,
)
from llm_python.contract.options import Options


def check_room(open_sequences: int, wanted: int, limits: Limits) -> None:
    limit = limits.max_open_sequences
    if wanted > limit:
        raise InvalidRequestError(f"the request has {wanted} sequences: the limit is {limit} (max_concurrent_requests)")
    if open_sequences + wanted > limit:
        raise OverloadedError(
            f"{open_sequences} sequences are open and the limit is {limit} (max_concurrent_requests); try again later"
        )


def check_room_for_images(open_jobs: Iterable[Job], wanted: Iterable[Job]) -> None:
    """Each sequence holds its own copy of its images until it ends."""
    size, limit = sum(len(image) for job in wanted for image in job.images), MAX_OPEN_IMAGE_BYTES
    if size > limit:
        raise InvalidRequestError(f"the images of all the request's sequences are {size} bytes: the limit is {limit}")
    if size and size + sum(len(image) for job in open_jobs for image in job.images) > limit:
        raise OverloadedError(f"the open sequences' images would pass the limit of {limit} bytes; try again later")


def check_images(images: Sequence[bytes], limits: Limits) -> None:
    if images and limits.image_token is None:
        raise InvalidRequestError("the request has an image, but this model takes only text")
    if len(images) > MAX_IMAGES:
        raise InvalidRequestError(f"the prompt has {len(images)} images: the limit is {MAX_IMAGES}")
    if (size := sum(map(len, images))) > MAX_IMAGE_BYTES:
        raise InvalidRequestError(f"the prompt's images are {size} bytes: the limit is {MAX_IMAGE_BYTES}")


def check_whole(rows: Sequence[tuple[Options, list[Job]]]) -> None:
    """Bounds what grows with a request's rows and sequences together, and would keep others waiting."""
    if len(rows) > 1 and any(options.resume_ids for options, _ in rows):
        raise InvalidRequestError(f"the request has {len(rows)} rows: resume_ids allows only 1")
    listed = held = 0
    for options, jobs in rows:
        listed += len(jobs) * (
            len(options.logit_bias) + len(options.stop_token_ids) + sum(map(len, options.bad_word_ids))
        )
        tokens = sum(len(job.prompt) * job.score_prompt + job.max_tokens * (not options.stream) for job in jobs)
        held += tokens * options.top_logprobs
    if listed > MAX_LISTED_IN_ALL:
        raise InvalidRequestError(
            f"logit_bias, stop_token_ids and bad words list {listed} tokens over all sequences: the limit is "
            f"{MAX_LISTED_IN_ALL}"
        )
    if held > MAX_ALTERNATIVES_HELD:
        raise InvalidRequestError(
            f"top_logprobs asks for {held} alternatives at once: the limit is {MAX_ALTERNATIVES_HELD}; stream the "
            "answer, or ask for fewer"
        )


def too_long(length: object, limits: Limits) -> InvalidRequestError:
    return InvalidRequestError(
        f"the prompt has {length} tokens: the limit is {limits.max_input_tokens} (max_input_tokens); "
        "shorten it or set truncate"
    )


def admit(prompt: Sequence[int], options: Options, limits: Limits) -> list[Job]:
    """One job for each answer that is asked for."""
    check_images(options.image, limits)
    if options.image and options.truncate and limits.image_token in prompt[: -options.truncate]:
        raise InvalidRequestError(f"truncate is {options.truncate}: that would cut an image from {len(prompt)} tokens")
    prompt = list(prompt[-options.truncate :] if options.truncate else prompt)
    max_tokens = _check_lengths(len(prompt), options, limits)
    eos_ids = limits.eos_ids if options.end_id is None else {options.end_id} - {-1}
    _check_ids("the prompt", prompt, limits)
    _check_ids("resume_ids", options.resume_ids, limits)
    _check_ids("end_id", eos_ids, limits)
    _check_ids("stop_token_ids", options.stop_token_ids, limits)
    _check_ids("logit_bias", options.logit_bias, limits)
    _check_bans(options, limits)

    sampling, resume_ids = _sampling(options, limits), list(options.resume_ids)
    eos, stops = frozenset(() if options.ignore_eos else eos_ids), frozenset(options.stop_token_ids)
    grammar = next(iter(options.grammars()), None)
    salt = hashlib.sha256(ascii(options.cache_salt).encode()).digest() if options.cache_salt else b""
    return [
        Job(
            prompt,
            max_tokens,
            sampling,
            options.first_sequence + i,
            resume_ids,
            options.min_tokens,
            eos,
            stops,
            options.prompt_logprobs and not i,
            grammar=grammar,
            cache_salt=salt,
            images=options.image,
        )
        for i in range(options.num_return_sequences)
    ]


def _check_lengths(prompt: int, options: Options, limits: Limits) -> int:
    if not prompt:
        raise InvalidRequestError("the prompt is empty: it needs at least one token")
    if prompt > limits.max_input_tokens:
        raise too_long(prompt, limits)
    room = limits.max_total_tokens - prompt
    default = options.default_max_tokens
    if options.top_logprobs and not options.stream:
        held = MAX_ALTERNATIVES_HELD // options.top_logprobs - prompt * options.prompt_logprobs
        default = min(default, max(held // options.num_return_sequences, 1))
    max_tokens = options.max_tokens or min(max(default, options.min_tokens), room)
    if max_tokens > room:
        raise InvalidRequestError(
            f"max_tokens is {quote(max_tokens)}: after a prompt of {prompt} tokens the limit is {room} "
            f"(max_total_tokens is {limits.max_total_tokens})"
        )
    if options.min_tokens > max_tokens:
        raise InvalidRequestError(f"min_tokens is {quote(options.min_tokens)}: the limit is {max_tokens} (max_tokens)")
    if len(options.resume_ids) >= max_tokens:
        raise InvalidRequestError(
            f"resume_ids has {len(options.resume_ids)} tokens: it must have fewer than {max_tokens} (max_tokens)"
        )
    if options.resume_ids and options.num_return_sequences > 1:
        raise InvalidRequestError(f"num_return_sequences is {options.num_return_sequences}: resume_ids allows only 1")
    return max_tokens


def _check_ids(field: str, ids: Collection[int], limits: Limits) -> None:
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < limits.vocabulary:
            raise InvalidRequestError(
                f"{field} has the token id {quote(extreme)}: ids run from 0 to {limits.vocabulary - 1}"
            )


def _check_bans(options: Options, limits: Limits) -> None:
    listed = [token for word in options.bad_word_ids for token in word]
    if len(listed) > MAX_LISTED_TOKENS:
        raise InvalidRequestError(
            f"bad_words and bad_word_ids have {len(listed)} tokens: the limit is {MAX_LISTED_TOKENS}"
        )
    _check_ids("bad_word_ids", listed, limits)
    if len({word for word in options.bad_word_ids if len(word) == 1}) == limits.vocabulary:
        raise InvalidRequestError(f"bad_word_ids bans all {limits.vocabulary} tokens: at least one must be allowed")


def _sampling(options: Options, limits: Limits) -> Sampling:
    if options.top_logprobs > limits.vocabulary:
        raise InvalidRequestError(f"top_logprobs is {options.top_logprobs}: the model has {limits.vocabulary} tokens")
    filtered = options.top_k > 0 or any((options.top_p, options.min_p, options.typical_p))
    return Sampling(
        seed=secrets.randbits(53) if options.seed is None else options.seed,  # what JavaScript can read back exactly
        temperature=float(filtered) if options.temperature is None else options.temperature,
        top_k=max(options.top_k, 0),
        top_p=options.top_p or 1.0,
        min_p=options.min_p,
        typical_p=options.typical_p or 1.0,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
        bad_word_ids=options.bad_word_ids,
        log_probs=options.wants_log_probs,
        top_logprobs=options.top_logprobs,
        watermark=options.watermark,
    )
