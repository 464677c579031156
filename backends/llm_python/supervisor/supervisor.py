"""Runs sequences on whichever group is alive, so that their owners see only tokens, pauses and an end."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from llm_python.contract.errors import BulkheadError, GenerationError, SetupError, UnavailableError
from llm_python.contract.events import announce
from llm_python.contract.jobs import Job, Update
from llm_python.contract.messages import Load
from llm_python.contract.resolver import resolve_model
from llm_python.contract.results import Health
from llm_python.contract.settings import Settings
from llm_python.supervisor.fleet import Fleet
from llm_python.supervisor.journal import Journal
from llm_python.supervisor.quarantine import Quarantine
from llm_python.supervisor.setup import REFERENCE_KERNELS, decide_setup, threads_per_rank
from llm_python.supervisor.trial import failed_ops
from llm_python.text.record import limits_of, read_record

BACKOFF_SECONDS = (0, 0, 0.25, 0.5, 1, 2, 4)
"""The wait before each restart that follows no progress. After the last, the server gives up on its open requests."""

_RETRY_SECONDS = 30
_STABLE_SECONDS = 10


@dataclass
class Totals:
    generated_tokens: int = 0
    prefix_cache_hit_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    quarantined: int = 0


class Supervisor:
    """For one thread, which calls `poll` when `fleet.inbox` is readable and several times a second besides."""

    def __init__(self, settings: Settings, folder: Path, remember_passes: bool = True) -> None:
        """Returns once the first group has loaded and warmed up."""
        self._settings = settings
        record = resolve_model(settings)
        setup = decide_setup(settings, record)
        self._failed_ops = failed_ops(setup, 4 * settings.step_timeout, remember_passes)
        for op, cause in self._failed_ops.items():
            announce("notice", f"the {op} kernel is replaced by the reference: {cause}")
            if settings.deterministic:
                raise SetupError(f"deterministic is set, but the {op} kernel cannot be used: {cause}")

        self.fleet = Fleet(replace(setup, replaced_ops=tuple(self._failed_ops)), folder, settings.step_timeout)
        self.journal, self._quarantine = Journal(), Quarantine()
        self.totals, self.load = Totals(), Load()
        self._failures, self._cause = 0, ""
        self._unsettled = False  # whether the group may not be running what it should
        announce("progress", "starting workers")
        try:
            while not self.fleet.ready:
                self.fleet.inbox.socket.poll(50)
                self.poll()
            self.limits = limits_of(read_record(record), settings, self.fleet.ready.pool_tokens)
        except BaseException:
            self.fleet.close()
            raise

    @property
    def health(self) -> Health:
        name = self._settings.served_model_name or self._settings.model_id
        if self.fleet.serving:
            return Health("ready", name)
        return Health("failed" if self._failures > len(BACKOFF_SECONDS) else "recovering", name, self._cause)

    def open(self, jobs: list[Job]) -> list[int]:
        if self.health.state == "failed":
            raise self._given_up()
        self._unsettled = True
        return [self.journal.open(job) for job in jobs]

    def close(self, sequence: int) -> None:
        """Stops work on a sequence, which may have ended already."""
        self._unsettled |= self._quarantine.active
        self._quarantine.clear(sequence)
        if (cancel := self.journal.close(sequence)) and self.fleet.serving:
            self.fleet.serving.order(cancel)

    def poll(self) -> list[Update]:
        updates: list[Update] = []
        self._unsettled |= self._quarantine.active
        for step in self.fleet.receive():
            self.load = step.load
            self.totals.preemptions += step.load.preemptions
            updates += filter(None, map(self._record, step.updates))
        if cause := self.fleet.watch():
            updates += self._recover(cause)
        if self._unsettled and (group := self.fleet.serving):
            for order in self.journal.reconcile(self._quarantine.allows):
                group.order(order)
            self._unsettled = False
        return updates

    def summary(self) -> dict[str, str]:
        ready, setup, limits = self.fleet.ready, self.fleet.setup, self.limits
        assert ready
        kernels = setup.kernels
        if setup.replaced_ops:
            causes = "; ".join(dict.fromkeys(self._failed_ops.values()))
            kernels += f", but the reference for {', '.join(setup.replaced_ops)} ({causes})"
        exact = setup.exact and setup.kernels != REFERENCE_KERNELS and not setup.replaced_ops
        threads = f", each with {threads_per_rank(setup)} thread(s)" if setup.device == "cpu" else ""
        return {
            "model": f"{self.health.model} in {ready.dtype}, up to {limits.max_total_tokens} tokens",
            "device": ready.device_name,
            "ranks": f"{setup.ranks}{threads}",
            "kernels": f"{kernels}; answers {'are bit-identical' if exact else 'may differ by rounding'} under load",
            "KV pool": f"{ready.pool_tokens} tokens, {ready.pool_bytes / 1e9:.2f} GB on each rank",
        }

    def _record(self, reported: Update) -> Update | None:
        if update := self.journal.record(reported):
            self._failures = 0
            self.totals.generated_tokens += len(update.tokens)
            self.totals.prefix_cache_hit_tokens += update.cached_tokens or 0
            for _ in update.tokens:
                self._quarantine.on_token(update.sequence)
            if update.finish or update.error:
                self.journal.close(update.sequence)
                self._quarantine.clear(update.sequence)
        return update

    def _recover(self, cause: str) -> list[Update]:
        group, running = self.fleet.group, self.journal.running
        assert group
        if group.served_seconds is not None and (running or group.served_seconds > _STABLE_SECONDS):
            self._failures = 0  # if a request is to blame, quarantine will find it
        else:
            self._failures += 1
        given_up = self._failures > len(BACKOFF_SECONDS)
        if not self.fleet.ready and (group.refusal or given_up):
            raise SetupError(
                group.refusal or f"the workers failed to start {self._failures} times; the last time, {cause}"
            )

        announce("notice", f"replacing the workers, because {cause}")
        self.fleet.replace_group(_RETRY_SECONDS if given_up else BACKOFF_SECONDS[max(self._failures - 1, 0)])
        self.journal.forget_runs()
        self.totals.restarts += 1
        self.load, self._cause, self._unsettled = Load(), cause, True
        if given_up:
            announce("notice", str(self._given_up()))
            return self._fail(self.journal.sequences, self._given_up())
        if running and (guilty := self._quarantine.on_death(running)) is not None:
            self.totals.quarantined += 1
            error = GenerationError(f"this request was given up, because it twice ended the workers alone: {cause}")
            return self._fail([guilty], error)
        return []

    def _fail(self, sequences: list[int], error: BulkheadError) -> list[Update]:
        for sequence in sequences:
            self.close(sequence)
        return [Update(sequence, error=error.wire()) for sequence in sequences]

    def _given_up(self) -> UnavailableError:
        return UnavailableError(
            f"the workers failed to start {self._failures} times in a row; the last time, {self._cause}"
        )
