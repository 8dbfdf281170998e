"""From text to token ids: messages, chat templates and tokenizers."""
