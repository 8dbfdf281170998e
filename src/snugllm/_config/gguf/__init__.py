"""llama.cpp's file format, translated into what the rest of the engine knows: a checkpoint's folder."""
