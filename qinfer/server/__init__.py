"""`qinfer serve`: the APIs of OpenAI, Anthropic and Kobold, over the same engine as `LLM`."""
