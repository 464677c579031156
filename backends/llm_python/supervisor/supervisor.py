"""Runs sequences on whichever group is alive, so that their owners see only tokens, pauses and an end."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from llm_python.contract.errors import BulkheadError, GenerationError, SetupError, UnavailableError
from llm_python.contract.events import announce
from llm_python.contract.jobs import Job, Update
from llm_python.contract.resolver import resolve_model
from llm_python.contract.results import Health
from llm_python.contract.settings import Settings
from llm_python.supervisor.fleet import Fleet, Replica
from llm_python.supervisor.group import Fault, FaultKind, Hosts
from llm_python.supervisor.journal import Addressed, Journal
from llm_python.supervisor.local import LocalHosts
from llm_python.supervisor.quarantine import Quarantine
from llm_python.supervisor.remote import RayHosts
from llm_python.supervisor.setup import REFERENCE_KERNELS, decide_setup
from llm_python.supervisor.trial import tried
from llm_python.text.record import limits_of, read_record


@dataclass
class Totals:
    generated_tokens: int = 0
    prefix_cache_hit_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    quarantined: int = 0
    restarts: Counter[FaultKind] = field(default_factory=Counter)


class Supervisor:
    """For one thread, which calls `poll` when `fleet.inbox` is readable and several times a second besides."""

    def __init__(self, settings: Settings, folder: Path, remember_passes: bool = True) -> None:
        """Returns once every replica has loaded and warmed up."""
        self._settings = settings
        record = resolve_model(settings)
        setup = decide_setup(settings, record)
        hosts: Hosts
        self._failed_ops: dict[str, str] = {}
        if settings.ray_address:
            hosts = RayHosts(settings.model_copy(update={"revision": read_record(record).revision}), folder)
        else:
            setup, self._failed_ops = tried(setup, settings, remember_passes)
            hosts = LocalHosts(setup, folder)
        self.fleet = Fleet(setup, hosts, settings.step_timeout)
        self.journal, self._quarantine, self.totals = Journal(), Quarantine(), Totals()
        self._unsettled = False  # whether the groups may not be running what they should
        announce("progress", "starting workers")
        try:
            while not (ready := self.fleet.ready):
                self.fleet.inbox.socket.poll(50)
                self.poll()
            self.limits = limits_of(read_record(record), settings, ready.pool_tokens)
        except BaseException:
            self.fleet.close()
            raise

    @property
    def health(self) -> Health:
        name, replicas = self._settings.served_model_name or self._settings.model_id, self.fleet.replicas
        if self.fleet.serving:
            return Health("ready", name)
        return Health("failed" if all(r.given_up for r in replicas) else "recovering", name, replicas[0].cause)

    def open(self, jobs: list[Job]) -> list[int]:
        if self.health.state == "failed":
            raise UnavailableError(_failures(self.fleet.replicas[0]))
        self._unsettled = True
        return [self.journal.open(job) for job in jobs]

    def close(self, sequence: int) -> None:
        """Stops work on a sequence, which may have ended already."""
        self._unsettled |= self._quarantine.active
        self._quarantine.clear(sequence)
        self._send(self.journal.close(sequence))

    def poll(self) -> list[Update]:
        updates: list[Update] = []
        self._unsettled |= self._quarantine.active
        for step in self.fleet.receive():
            self.totals.preemptions += step.load.preemptions
            self.totals.draft_tokens += step.load.drafted
            self.totals.accepted_draft_tokens += step.load.accepted
            updates += filter(None, map(self._record, step.updates))
        for replica, fault in self.fleet.watch():
            updates += self._recover(replica, fault)
        if self._unsettled and (serving := self.fleet.serving):
            self._send(self.journal.reconcile(self._quarantine.allows, serving))
            self._unsettled = False
        return updates

    def summary(self) -> dict[str, str]:
        ready, setup, limits = self.fleet.ready, self.fleet.setup, self.limits
        assert ready
        kernels = setup.kernels
        if setup.replaced_ops:
            causes = "; ".join(dict.fromkeys(self._failed_ops.values())) or "see the nodes' logs"
            kernels += f", but the reference for {', '.join(setup.replaced_ops)} ({causes})"
        exact = setup.exact and setup.kernels != REFERENCE_KERNELS and not setup.replaced_ops
        threads = f", each with {setup.threads} thread(s)" if setup.device == "cpu" else ""
        return {
            "model": f"{self.health.model} in {ready.dtype}, up to {limits.max_total_tokens} tokens",
            "device": ready.device_name,
            "ranks": f"{setup.ranks}{threads}" + (f"; {setup.replicas} replicas" if setup.replicas > 1 else ""),
            "kernels": f"{kernels}; answers {'are bit-identical' if exact else 'may differ by rounding'} under load",
            "KV pool": f"{ready.pool_tokens} tokens, {ready.pool_bytes / 1e9:.2f} GB on each rank",
        }

    def _record(self, reported: Update) -> Update | None:
        if update := self.journal.record(reported):
            self.totals.generated_tokens += len(update.tokens)
            self.totals.prefix_cache_hit_tokens += update.cached_tokens or 0
            for _ in update.tokens:
                self._quarantine.on_token(update.sequence)
            if update.finish or update.error:
                self.journal.close(update.sequence)
                self._quarantine.clear(update.sequence)
        return update

    def _send(self, orders: list[Addressed]) -> None:
        for number, order in orders:
            if group := self.fleet.replicas[number].serving:
                group.order(order)

    def _recover(self, replica: Replica, fault: Fault) -> list[Update]:
        running = self.journal.forget_runs(replica.number)
        replica.retire(fault, had_work=bool(running))
        if not self.fleet.ready and (fault.kind in ("refused", "unplaced") or replica.given_up):
            raise SetupError(_failures(replica) if replica.given_up else fault.cause)

        whose = f" of replica {replica.number}" if len(self.fleet.replicas) > 1 else ""
        announce("notice", f"replacing the workers{whose}, because {fault.cause}")
        self.totals.restarts[fault.kind] += 1
        self._unsettled = True
        if self.health.state == "failed":
            announce("notice", _failures(replica))
            return self._fail(self.journal.sequences, UnavailableError(_failures(replica)))
        if running and (guilty := self._quarantine.on_death(running)) is not None:
            self.totals.quarantined += 1
            cause = f"this request was given up, because it twice ended the workers alone: {fault.cause}"
            return self._fail([guilty], GenerationError(cause))
        return []

    def _fail(self, sequences: list[int], error: BulkheadError) -> list[Update]:
        for sequence in sequences:
            self.close(sequence)
        return [Update(sequence, error=error.wire()) for sequence in sequences]


def _failures(replica: Replica) -> str:
    return f"the workers failed to start {replica.failures} times in a row; the last time, {replica.cause}"
