"""What `LLM` and the server share: prompts become engine requests, and engine outputs become answers."""
