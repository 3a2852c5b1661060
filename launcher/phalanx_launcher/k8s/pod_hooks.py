"""What an agent does for Kubernetes: it heeds a cordon, answers probes, and says why it has ended."""

import asyncio
import contextlib

from phalanx_launcher.config.pod import AgentPod
from phalanx_launcher.k8s import probes
from phalanx_launcher.k8s.container import write_termination_message
from phalanx_launcher.k8s.cordon import NodeWatch
from phalanx_launcher.observe.recovery_log import headline
from phalanx_launcher.observe.web import serve
from phalanx_train.engine.client import JobClient
from phalanx_train.errors import ExitCode
from phalanx_train.util.aio import Tasks

_FIRST_LOOK = 3.0  # seconds


class PodHooks:
    def __init__(self, pod: AgentPod, client: JobClient) -> None:
        self._pod = pod
        self._client = client
        self._listener = probes.listener()
        self._watch = NodeWatch(pod.identity, client.cordon, warned=bool(pod.warning))
        self._lasting = Tasks(
            client.runtime.fail
        )  # these go on while the agent leaves, as the store's host may for long

    async def run(self) -> None:
        if self._listener:
            self._lasting.spawn(serve(self._listener, probes.routes(self._client.settings, self._client.view)))
        if self._pod.identity.node:
            await self._watch.run()

    async def wait_for_node(self) -> None:
        """Wait until a cordon would be known."""
        if self._pod.here:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._watch.checked.wait(), _FIRST_LOOK)

    def close(self, exit_code: ExitCode, error: str, signalled: bool) -> ExitCode:
        """Returns the pod's exit code. 1 and 2 fail the whole Job, which a pod that is only deleted must not do."""
        self._lasting.cancel()
        view = self._client.view()
        job = view.job if view and view.job.phase.final else None
        if job is None or exit_code is not job.exit_code:
            write_termination_message(error or "the agent has failed")
            return ExitCode.INFRASTRUCTURE if signalled else exit_code
        if exit_code is ExitCode.SUCCESS:
            write_termination_message(headline(job))
            return exit_code
        failure = job.cause.failure if job.cause else None
        write_termination_message(headline(job), failure.trace if failure else "")
        return ExitCode.INFRASTRUCTURE if job.stop == "SIGTERM" else exit_code
