"""What the routes see of the engines: one queue, with one or several replicas behind it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from snugllm._engine.messages import EngineRequest
from snugllm._errors import QueueFullError, ReplyError, RequestError, UnavailableError
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._server.affinity import Affinity
from snugllm._server.budget import Claim
from snugllm._server.job import Job, bytes_held
from snugllm._server.replica import Replica
from snugllm._step import Adapter


class EngineClient:
    def __init__(self, replicas: list[Replica], most_open: int) -> None:
        self.replicas = replicas
        self._most_open = most_open
        self._affinity = Affinity()
        self._refusal: str | None = None

    @property
    def open_sequences(self) -> int:
        return sum(replica.load.open for replica in self.replicas)

    def check_alive(self) -> None:
        if not any(replica.is_alive for replica in self.replicas):
            raise UnavailableError("The engine has stopped. The server's log has the cause.")
        if self._refusal is not None:
            raise UnavailableError(self._refusal)

    def check_room(self, sequences: int) -> None:
        self.check_alive()
        limit = f"{self._most_open} sequences (--max-num-queued-reqs)"
        if sequences > self._most_open:
            raise RequestError(f"This server takes {limit} at most. Lower n, or split the request.", "n")
        if self.open_sequences + sequences > self._most_open:
            raise QueueFullError(
                f"The queue is full: this server takes {limit} at a time. Try again shortly."
            )

    def submit(
        self,
        choices: Sequence[SequenceOutput],
        streamed: bool,
        arrival: float,
        claim: Claim,
        adapter: Adapter | None = None,
    ) -> Job:
        self.check_room(len(choices))
        group = choices[0].request.request_id
        requests = [
            replace(choice.request, group=group, streamed=streamed, adapter=adapter) for choice in choices
        ]
        claim.take(bytes_held(requests))
        job = Job(choices, streamed, arrival, claim)
        try:
            if len(self.replicas) == 1:
                self.replicas[0].add(job, dict(enumerate(requests)))
            else:
                self._spread(job, requests)
        except UnicodeEncodeError:
            job.cancel(
                error := RequestError("The request must be valid Unicode text, with no lone surrogates.")
            )
            raise error from None
        return job

    def count_abort(self) -> None:
        """A client left while its request waited to be prepared, so before any replica had it."""
        self.replicas[0].metrics.finished["abort"] += 1

    def close(self, error: ReplyError) -> None:
        """Fail every open request, and refuse all later ones."""
        self._refusal = str(error)
        for replica in self.replicas:
            replica.cancel_all(error)

    def _spread(self, job: Job, requests: list[EngineRequest]) -> None:
        """The samples of one prompt stay together, since they share its cache."""
        loads = {index: replica.load for index, replica in enumerate(self.replicas) if replica.is_alive}
        parts: dict[int, dict[int, EngineRequest]] = {}
        for _, numbered in groupby(enumerate(requests), lambda pair: id(pair[1].prompt_token_ids)):
            samples = dict(numbered)
            first = next(iter(samples.values()))
            salt = first.cache_salt, first.adapter and first.adapter.digest
            index = self._affinity.choose(first.prompt_token_ids, salt, loads)
            loads[index] = loads[index]._replace(open=loads[index].open + len(samples))
            parts.setdefault(index, {}).update(samples)
        for index, part in parts.items():
            self.replicas[index].add(job, part)
