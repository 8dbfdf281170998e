"""Drafters guess a request's next tokens, so that one pass of the model can check several."""
