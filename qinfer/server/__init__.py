"""`qinfer serve`: an OpenAI-compatible server over the same engine as `LLM`."""
