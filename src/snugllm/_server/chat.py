"""The replies of /v1/chat/completions."""

from snugllm._frontend.choice import LogprobRow
from snugllm._frontend.intake import Intake
from snugllm._server.reply import Json, Piece, Reply, finite, prompt_logprobs
from snugllm._server.schemas import ChatRequest


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model_name: str, intake: Intake) -> None:
        text = intake.tokenizer.render_chat(
            request.messages,
            tools=request.tools,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            variables=request.chat_template_kwargs,
        )
        super().__init__(request, [intake.tokenizer.encode_chat(text)], model_name, intake)
        self._token_bytes = intake.tokenizer.token_bytes()
        self._top_count = request.top_logprobs

    def whole(self) -> Json:
        return super().whole() | {"prompt_logprobs": prompt_logprobs(self.choices[0])}

    def whole_choice(self, piece: Piece) -> Json:
        return {"message": {"role": "assistant", "content": piece.text}, "logprobs": self._logprobs(piece)}

    def opening_choice(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def streamed_choice(self, piece: Piece) -> Json:
        return {"delta": {"content": piece.text}, "logprobs": self._logprobs(piece)}

    def _logprobs(self, piece: Piece) -> Json | None:
        if piece.logprobs is None:
            return None
        return {"content": list(map(self._position, piece.token_ids, piece.logprobs))}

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
