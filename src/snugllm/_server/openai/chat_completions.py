"""The replies of /v1/chat/completions."""

import uuid
from collections.abc import Sequence

from snugllm._frontend.chat import start_chat
from snugllm._frontend.output.events import Arguments, CallStart, Event, Finish, LogprobRow, Text, Thought
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._frontend.prompts import Prompts
from snugllm._server.json_text import Json, quoted, to_json
from snugllm._server.openai.choices import ChoicesTranslator, check_volume, finite, prompt_logprobs
from snugllm._server.openai.schemas import ChatBody

# It waits for the first token, since benchmarks take the first event to be that token.
_OPENING = '"delta":{"role":"assistant","content":""},"logprobs":null'


class ChatTranslator(ChoicesTranslator):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model_name: str, prompts: Prompts) -> None:
        request = body.chat_request(prompts.processor)
        check_volume(1, 0, request.params)  # before n sequences are made
        super().__init__(start_chat(request, prompts), model_name, body.stream_options)
        check_volume(1, self.usage().prompt_tokens, request.params)
        self._token_bytes = prompts.processor.tokenizer.token_bytes()
        self._top_count = body.top_logprobs
        self._shows_reasoning = body.include_reasoning
        self._is_named_call = request.named_tool is not None

    def finish_reason(self, finish: Finish) -> str:
        chose_calls = finish.has_calls and not self._is_named_call
        return "tool_calls" if finish.reason == "stop" and chose_calls else finish.reason

    def whole(self) -> Json:
        return super().whole() | {"prompt_logprobs": prompt_logprobs(self.reply.sequences[0])}

    def whole_choice(self, index: int, events: list[Event]) -> Json:
        delta = self._delta(events)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if delta else "", "reasoning": None, **delta}
        return {"message": message, "logprobs": self._logprobs(self.reply.sequences[index])}

    def streamed_fields(self, index: int, events: list[Event], is_first: bool) -> Sequence[str]:
        sequence = self.reply.sequences[index]
        if len(events) == 1 and isinstance(events[0], Text):  # the common case, cheaply
            delta = f'"content":{quoted(events[0].text)}'
        else:
            delta = to_json(self._delta(events))[1:-1]
        chunks = [_OPENING] if is_first else []
        if delta or sequence.logprobs or sequence.finish_reason:
            logprobs = "null" if sequence.logprobs is None else to_json(self._logprobs(sequence))
            delta = delta or '"content":""'
            chunks.append(f'"delta":{{{delta}}},"logprobs":{logprobs}')
        return chunks

    def _delta(self, events: list[Event]) -> Json:
        reasoning = content = ""
        calls: dict[int, Json] = {}
        for event in events:
            match event:
                case Thought(text) if self._shows_reasoning:
                    reasoning += text
                case Text(text):
                    content += text
                case CallStart(index, name):
                    call_id, function = f"call_{uuid.uuid4().hex[:24]}", {"name": name, "arguments": ""}
                    calls[index] = {"index": index, "id": call_id, "type": "function", "function": function}
                case Arguments(index, text):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        fields = {"reasoning": reasoning, "content": content, "tool_calls": list(calls.values())}
        return {name: value for name, value in fields.items() if value}

    def _logprobs(self, sequence: SequenceOutput) -> Json | None:
        if sequence.logprobs is None:
            return None
        return {"content": [self._position(token, row) for token, row in sequence.take_logprobs()]}

    def _position(self, own: int, row: LogprobRow) -> Json:
        best = sorted(row, key=lambda token: -row[token].logprob)[: self._top_count]
        return self._entry(own, row) | {"top_logprobs": [self._entry(token, row) for token in best]}

    def _entry(self, token: int, row: LogprobRow) -> Json:
        spelling, logprob = row[token].decoded_token, finite(row[token].logprob)
        return {"token": spelling, "logprob": logprob, "bytes": list(self._token_bytes[token])}
