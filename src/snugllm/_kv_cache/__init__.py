"""The KV cache's bookkeeping: formats, layout, slabs, prefix index and tables. No tensors here."""
