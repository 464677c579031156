"""A worker's life. It imports everything, waits as a spare until it is given a rank, loads, and serves until killed.

Usage: python -m llm_python.worker INBOX SUPERVISOR KERNELS
"""

import gc
import importlib
import os
import sys
import threading

import torch

from llm_python.contract.channel import SECRET_VARIABLE, Inbox, Outbox
from llm_python.contract.errors import SetupError
from llm_python.contract.messages import Assign, Cancel, Order, Plan, Ready, Refused, Report, Stepped, Submit
from llm_python.worker.device import claim_device
from llm_python.worker.loop import StepLoop
from llm_python.worker.pulse import Pulse
from llm_python.worker.ranks import RankGroup
from llm_python.worker.reports import Reports
from llm_python.worker.runner import Runner
from llm_python.worker.warmup import warm_up

_SECRET = os.environ.get(SECRET_VARIABLE, "")


class Worker:
    def __init__(self, inbox: Inbox[Order], supervisor: str, epoch: int, assignment: Assign) -> None:
        self._inbox, self._epoch, self._assignment = inbox, epoch, assignment
        self._supervisor = Outbox(supervisor, _SECRET)
        self._pulse = Pulse(supervisor, _SECRET, epoch, assignment.rank)

    def serve(self) -> None:
        setup, rank, pulse = self._assignment.setup, self._assignment.rank, self._pulse
        try:
            ranks = RankGroup(
                rank, setup.ranks, self._assignment.store, claim_device(setup, rank), pulse.moved, setup.exact
            )
            runner = Runner(setup, ranks, pulse.loaded)
            if rank:
                self._follow(runner)
            else:
                self._lead(runner)
        except SetupError as error:
            self._report(Refused(str(error)))
            threading.Event().wait()  # the supervisor ends the group once it has the cause

    def _lead(self, runner: Runner) -> None:
        followers = [Outbox(url, _SECRET) for url in self._assignment.inboxes[1:]]

        def tell_ranks(plan: Plan) -> None:
            for follower in followers:
                follower.send(Order(self._epoch, plan))

        loop = StepLoop(runner, tell_ranks)
        warm_up(loop, runner.setup)
        gc.freeze()
        self._report(runner.describe())
        reports = Reports(runner.setup.device, lambda updates: self._report(Stepped(updates, loop.scheduler.load())))
        while True:
            for order in self._inbox.drain() if loop.busy else [self._wait(runner), *self._inbox.drain()]:
                if isinstance(order.body, Submit):
                    loop.submit(order.body.sequence, order.body.job)
                elif isinstance(order.body, Cancel):
                    loop.close(order.body.sequence)
            if loop.scheduler.waiting:  # a prefill may take long
                reports.release()
            reports.add(loop.step())
            self._pulse.moved()  # also by a step that only waited for a grammar or an image

    def _follow(self, runner: Runner) -> None:
        gc.freeze()
        while True:
            plan = self._wait(runner).body
            assert isinstance(plan, Plan)
            for _ in runner.run(plan):
                pass

    def _wait(self, runner: Runner) -> Order:
        def has_orders() -> bool:
            self._pulse.moved()
            return bool(self._inbox.socket.poll(0))

        if runner.graphs:
            runner.graphs.capture_all(has_orders)
        self._pulse.waiting = True
        order = self._inbox.take()
        self._pulse.waiting = False
        return order

    def _report(self, body: Ready | Refused | Stepped) -> None:
        self._supervisor.send(Report(self._epoch, self._assignment.rank, body))


def main(inbox_url: str, supervisor: str, kernels: str) -> None:
    inbox = Inbox(inbox_url, Order, _SECRET)
    importlib.import_module(kernels)
    order = inbox.take()
    assert isinstance(order.body, Assign)
    with torch.inference_mode():
        Worker(inbox, supervisor, order.epoch, order.body).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
