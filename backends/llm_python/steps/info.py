"""What the ensemble tells a client about its model."""

from pathlib import Path

from llm_python.contract.results import Info
from llm_python.contract.settings import Settings
from llm_python.supervisor.supervisor import Supervisor
from llm_python.text.record import read_record, read_tokenizer
from llm_python.text.template import read_template


def describe(supervisor: Supervisor, settings: Settings) -> Info:
    setup, ready = supervisor.fleet.setup, supervisor.fleet.ready
    assert ready
    record = read_record(Path(setup.record))
    template = read_template(settings.chat_template) if settings.chat_template else record.chat_template or ""
    added = read_tokenizer(Path(setup.record)).get_added_tokens_decoder()
    return Info(
        name=supervisor.health.model,
        model_id=settings.model_id,
        revision=record.revision,
        dtype=ready.dtype,
        device=setup.device,
        ranks=setup.ranks,
        pool_tokens=ready.pool_tokens,
        limits=supervisor.limits,
        sampling=record.sampling,
        chat_template=template,
        markers={token.content: number for number, token in added.items() if token.content in template},
    )
