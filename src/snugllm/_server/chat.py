"""The replies of /v1/chat/completions."""

import uuid
from collections.abc import Sequence

from snugllm._frontend.output.reply_parser import CallDelta, Delta, ReplyParser, markers_of
from snugllm._frontend.output.sequence import LogprobRow, SequenceOutput
from snugllm._frontend.text.markup import Thinking
from snugllm._server.prompts import Prompts
from snugllm._server.reply import Json, Reply, finite, prompt_logprobs, quoted, take_logprobs, to_json
from snugllm._server.schemas import ChatRequest, NamedToolChoice
from snugllm._server.tools import plan_tool_use

# It waits for the first token, since benchmarks take the first event to be that token.
_OPENING = '"delta":{"role":"assistant","content":""},"logprobs":null'


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model_name: str, prompts: Prompts) -> None:
        processor = prompts.processor
        params = request.sampling_params(processor.default_params)
        tools = plan_tool_use(request, params.structured_outputs, prompts)
        params.logit_bias = (params.logit_bias or {}) | tools.bans
        hides_tools = request.tool_choice == "none" and prompts.options.exclude_tools_when_tool_choice_none
        prompt, media = prompts.read_chat(request, with_tools=not hides_tools, salt=request.cache_salt)
        thoughts = processor.markup.thoughts
        markers = tuple(markers_of(thoughts, tools.syntax))
        super().__init__(request, params, [prompt], model_name, processor, tools.grammar, markers, media)

        in_thought = processor.markup.thinking(prompt) is Thinking.BEGUN
        self._parsers = [
            ReplyParser(
                thoughts,
                tools.syntax,
                in_thought=in_thought,
                verbatim=params.structured_outputs is not None,
                most_calls=None if request.parallel_tool_calls else 1,
            )
            for _ in self.choices
        ]
        self._token_bytes = processor.tokenizer.token_bytes()
        self._top_count = request.top_logprobs
        self._shows_reasoning = request.include_reasoning
        self._is_named_call = isinstance(request.tool_choice, NamedToolChoice)

    def finish_reason(self, index: int) -> str | None:
        reason = super().finish_reason(index)
        chose_calls = self._parsers[index].call_count and not self._is_named_call
        return "tool_calls" if reason == "stop" and chose_calls else reason

    def whole(self) -> Json:
        return super().whole() | {"prompt_logprobs": prompt_logprobs(self.choices[0])}

    def whole_choice(self, index: int) -> Json:
        delta = self._parse(index, self.choices[index].text)
        message: Json = {
            "role": "assistant",
            "content": delta.content or (None if delta.calls or delta.reasoning else ""),
            "reasoning": delta.reasoning or None,
        }
        if delta.calls:
            message["tool_calls"] = [_call(call) for call in delta.calls]
        return {"message": message, "logprobs": self._logprobs(self.choices[index])}

    def streamed_fields(self, index: int, text: str, is_first: bool) -> Sequence[str]:
        choice = self.choices[index]
        if not choice.finish_reason and self._parsers[index].passes(text):
            delta = text and f'"content":{quoted(text)}'
        else:
            delta = _delta_fields(self._parse(index, text))
        chunks = [_OPENING] if is_first else []
        if delta or choice.logprobs or choice.finish_reason:
            logprobs = "null" if choice.logprobs is None else to_json(self._logprobs(choice))
            delta = delta or '"content":""'
            chunks.append(f'"delta":{{{delta}}},"logprobs":{logprobs}')
        return chunks

    def _parse(self, index: int, text: str) -> Delta:
        parser, choice = self._parsers[index], self.choices[index]
        if choice.finish_reason is None:
            delta = parser.feed(text)
        else:
            delta = parser.finish(
                text, choice.finish_reason == "length" or isinstance(choice.stop_reason, str)
            )
        if not self._shows_reasoning:
            delta.reasoning = ""
        return delta

    def _logprobs(self, choice: SequenceOutput) -> Json | None:
        if choice.logprobs is None:
            return None
        return {"content": [self._position(token, row) for token, row in take_logprobs(choice)]}

    def _position(self, own: int, row: LogprobRow) -> Json:
        best = sorted(row, key=lambda token: -row[token].logprob)[: self._top_count]
        return self._entry(own, row) | {"top_logprobs": [self._entry(token, row) for token in best]}

    def _entry(self, token: int, row: LogprobRow) -> Json:
        entry = row[token]
        return {
            "token": entry.decoded_token,
            "logprob": finite(entry.logprob),
            "bytes": list(self._token_bytes[token]),
        }


def _delta_fields(delta: Delta) -> str:
    fields = []
    if delta.reasoning:
        fields.append(f'"reasoning":{quoted(delta.reasoning)}')
    if delta.content:
        fields.append(f'"content":{quoted(delta.content)}')
    if delta.calls:
        fields.append(
            f'"tool_calls":{to_json([{"index": call.index, **_call(call)} for call in delta.calls])}'
        )
    return ",".join(fields)


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
