"""snugllm: serve language models from a small, fast, quantized KV cache."""

from snugllm._version import __version__
from snugllm.inputs import TextPrompt, TokensPrompt
from snugllm.llm import LLM
from snugllm.outputs import CompletionOutput, Logprob, RequestOutput
from snugllm.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
