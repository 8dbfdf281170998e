"""The `snugllm` backend of lm-evaluation-harness. Importing this module registers it.

`python -m snugllm.lm_eval` is the harness's own command, with the backend registered.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice
from typing import Any

import lm_eval.models  # noqa: F401 - the harness lists its own backends only into an empty registry
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import model_registry
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from snugllm._errors import ConfigError, RequestError
from snugllm.llm import LLM
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import SamplingParams

__all__ = ["SnugLM"]

_BATCH = 512  # requests; their logprobs are Python objects, so a whole task's would fill the memory
_SCORING = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)

_Scored = tuple[tuple[str, str] | None, list[int], list[int]]  # the cache's key, context and continuation


class SnugLM(TemplateLM):  # type: ignore[misc]
    """The named arguments are those of the harness's `hf` backend. The rest go to `LLM`."""

    def __init__(
        self,
        pretrained: str,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        device: str = "auto",
        batch_size: object = None,  # the harness always passes these two, and the engine batches by itself
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        device = "auto" if device == "cuda:0" else device  # the harness's default, with or without a GPU
        self._llm = LLM(pretrained, device=device, **{"max_model_len": "auto", **options})
        self._name = str(pretrained)
        self._max_gen_toks, self._add_bos, self._prefix = max_gen_toks, add_bos_token, prefix_token_id
        self._think_end = think_end_token
        self._template_args: dict[str, Any] = (
            {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        )
        self._template_args |= {"chat_template": self._llm._chat_template, **(chat_template_args or {})}
        self.tokenizer = self._llm.get_tokenizer()
        # The harness scores a token after `max_length` others, and the engine needs room for one more.
        room = self._llm._processor.max_model_len - 2
        self.max_length = min(max_length or room, room)

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        for token in self._prefix, self.tokenizer.bos_token_id, self.eot_token_id:
            if token is not None:
                return token
        raise ConfigError("This tokenizer has no start or end token. Give prefix_token_id.")

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_bos is not False
        return self.tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ending: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return str(
            self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending | self._template_args)
        )

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[_Scored]:
            cuts = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return [(None, context, scored) for context, scored in map(make_disjoint_window, cuts)]

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for text in texts for window in text], disable_tqdm))
        totals = [sum(score for score, _ in islice(scores, len(text))) for text in texts]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        settings = [normalize_gen_kwargs(request.args[1], self._max_gen_toks) for request in requests]
        params = list(map(self._sampling_params, settings))
        prompts = [
            self.tok_encode(request.args[0])[own["max_gen_toks"] - self.max_length :]
            for request, own in zip(requests, settings, strict=True)
        ]
        texts = []
        for request, own, output in zip(
            requests, settings, self._run(prompts, params, disable_tqdm), strict=True
        ):
            texts.append(postprocess_generated_text(output.outputs[0].text, own["until"], self._think_end))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[_Scored], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if any(len(continuation) > self.max_length for _, _, continuation in requests):
            raise RequestError(f"A continuation has over {self.max_length} tokens. Raise max_length.")
        prompts = [(context + continuation)[-self.max_length - 1 :] for _, context, continuation in requests]
        outputs = self._run(prompts, [_SCORING] * len(prompts), disable_tqdm)
        scores = []
        for (key, _, continuation), output in zip(requests, outputs, strict=True):
            rows = output.prompt_logprobs or []
            pairs = zip(rows[len(rows) - len(continuation) :], continuation, strict=True)
            own = [row[token] for row, token in pairs if row]
            scores.append((sum(entry.logprob for entry in own), all(entry.rank == 1 for entry in own)))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, scores[-1])
        return scores

    def _sampling_params(self, settings: Mapping[str, Any]) -> SamplingParams:
        """As in transformers, the model's generation_config.json fills in what a task leaves out."""
        given = dict(settings)
        stop, count = given.pop("until"), given.pop("max_gen_toks")
        if count >= self.max_length:
            raise RequestError(f"max_gen_toks must be below max_length, which is {self.max_length}.")
        if not given.pop("do_sample"):
            given["temperature"] = 0
        if unknown := given.keys() - {field.name for field in fields(SamplingParams)}:
            raise RequestError(f"The generation setting {min(unknown)} is not supported. Leave it out.")
        # A thought may hold a stop string, and its end may be a special token.
        thinks = self._think_end is not None
        given.setdefault("skip_special_tokens", not thinks)
        given["stop"] = [] if thinks else list(filter(None, stop))
        return replace(self._llm.get_default_sampling_params(), max_tokens=count, **given)

    def _run(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams], quiet: bool
    ) -> Iterator[RequestOutput]:
        with tqdm(total=len(prompts), desc="Running requests", disable=quiet) as bar:
            for start in range(0, len(prompts), _BATCH):
                batch = slice(start, start + _BATCH)
                for output in self._llm.generate(prompts[batch], params[batch], use_tqdm=False):
                    if output.outputs[0].finish_reason == "error":  # it must not pass for a wrong answer
                        raise RuntimeError(f"A request failed: {output.outputs[0].stop_reason}")
                    bar.update()
                    yield output


if "snugllm" not in model_registry:  # a harness that reads entry points has it already
    model_registry.register("snugllm")(SnugLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
