"""The answer to one request, as events."""

from collections.abc import Callable, Sequence

from snugllm._frontend.output.events import Arguments, CallStart, Event, Finish, Text, Thought, Usage
from snugllm._frontend.output.reply_parser import Delta, ReplyParser
from snugllm._frontend.output.sequence import SequenceOutput


class Reply:
    """`n` sequences for each prompt. Without a parser, all that they say is text."""

    def __init__(
        self,
        sequences: Sequence[SequenceOutput],
        n: int,
        make_parser: Callable[[], ReplyParser] | None = None,
    ) -> None:
        self.sequences = sequences
        self.n = n
        self._parsers = [make_parser() if make_parser else None for _ in sequences]
        self._characters_read = [0] * len(sequences)

    def events(self, index: int) -> list[Event]:
        """What a sequence has said since the last call. `Finish` comes last."""
        sequence, parser, whole = self.sequences[index], self._parsers[index], self.sequences[index].text
        text, self._characters_read[index] = whole[self._characters_read[index] :], len(whole)
        reason, stop = sequence.finish_reason, sequence.stop_reason
        events: list[Event]
        if parser is None or (reason is None and parser.passes(text)):
            events = [Text(text)] if text else []
        elif reason is None:
            events = _in_order(parser.feed(text))
        else:
            events = _in_order(parser.finish(text, cut_short=reason == "length" or isinstance(stop, str)))
        if reason is not None:
            events.append(Finish(reason, stop, has_calls=parser is not None and parser.call_count > 0))
        return events

    def usage(self) -> Usage:
        firsts = self.sequences[:: self.n]
        return Usage(
            sum(len(first.request.prompt_token_ids) for first in firsts),
            sum(first.cached_tokens for first in firsts),
            sum(len(sequence.token_ids) for sequence in self.sequences),
        )


def _in_order(delta: Delta) -> list[Event]:
    events: list[Event] = [Thought(delta.reasoning)] if delta.reasoning else []
    events += [Text(delta.content)] if delta.content else []
    for call in delta.calls:
        events += [] if call.name is None else [CallStart(call.index, call.name)]
        events += [Arguments(call.index, call.arguments)] if call.arguments else []
    return events
