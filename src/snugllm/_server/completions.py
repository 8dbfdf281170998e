"""The replies of /v1/completions."""

from snugllm._frontend.intake import Intake
from snugllm._server.reply import Json, Piece, Reply, finite, prompt_logprobs
from snugllm._server.schemas import CompletionRequest


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, request: CompletionRequest, model_name: str, intake: Intake) -> None:
        prompts = [
            intake.tokenizer.encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
            for prompt in request.prompts()
        ]
        super().__init__(request, prompts, model_name, intake)
        self._offsets = [0] * len(self.choices)

    def whole_choice(self, piece: Piece) -> Json:
        scored = self.choices[piece.index - piece.index % self.n]  # the first of a prompt's choices scores it
        return self.streamed_choice(piece) | {"prompt_logprobs": prompt_logprobs(scored)}

    def streamed_choice(self, piece: Piece) -> Json:
        return {"text": piece.text, "logprobs": self._logprobs(piece)}

    def _logprobs(self, piece: Piece) -> Json | None:
        if piece.logprobs is None:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for own, row in zip(piece.token_ids, piece.logprobs, strict=True):
            names = {
                t: f"token_id:{t}" if e.decoded_token is None else e.decoded_token for t, e in row.items()
            }
            top: dict[str, float] = {}
            for token, entry in row.items():  # where two tokens read alike, the first has the place
                top.setdefault(names[token], finite(entry.logprob))
            columns["tokens"].append(names[own])
            columns["token_logprobs"].append(finite(row[own].logprob))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offsets[piece.index])
            self._offsets[piece.index] += len(names[own])
        return columns
