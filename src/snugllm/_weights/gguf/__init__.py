"""Loads the tensors of GGUF files. Quantized ones are repacked, without loss, as `PackedMatrix`."""
