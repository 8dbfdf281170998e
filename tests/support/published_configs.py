"""The published configs in the shared data, and what should become of each."""

SERVED = [
    "gemma-4-E2B-it",
    "gemma-4-E4B-it",
    "gemma-4-12B",
    "gemma-4-12B-it",
    "gemma-4-26B-A4B",
    "gemma-4-26B-A4B-it",
    "gemma-4-31B-it",
    "gemma-4-E2B-it-qat-w4a16-ct",
    "gemma-4-12B-it-qat-w4a16-ct",
    "nvidia-Gemma-4-26B-A4B-NVFP4",
    "nvidia-Gemma-4-31B-IT-NVFP4",
    "gemma-3n-E2B-it",
    "Phi-3-mini-4k-instruct",
    "Qwen2.5-1.5B-Instruct",
]
# name: a part of the error
REFUSED = {
    "gemma-4-E2B-it-assistant": "'gemma4_assistant' is not supported",
    "gemma-4-E4B-it-assistant": "'gemma4_assistant' is not supported",
    "gemma-4-26B-A4B-it-assistant": "'gemma4_assistant' is not supported",
}
