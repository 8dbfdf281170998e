"""snugllm: serve language models from a small, fast, quantized KV cache."""

from snugllm._version import __version__
from snugllm.engine.arg_utils import AsyncEngineArgs
from snugllm.inputs import TextPrompt, TokensPrompt
from snugllm.llm import LLM
from snugllm.outputs import CompletionOutput, Logprob, RequestOutput
from snugllm.sampling_params import SamplingParams, StructuredOutputsParams
from snugllm.v1.engine.async_llm import AsyncLLM

AsyncLLMEngine = AsyncLLM  # vLLM has both names

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
