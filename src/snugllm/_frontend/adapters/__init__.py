"""LoRA adapters, from their files to what the engine takes."""
