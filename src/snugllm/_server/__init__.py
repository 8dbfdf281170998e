"""The OpenAI-compatible server: HTTP and text in this process, the engine in a child."""
