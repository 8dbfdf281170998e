"""`bench serve`: load on a running server, ours or any other with the OpenAI API."""
