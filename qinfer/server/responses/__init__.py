"""OpenAI's Responses API, which Codex CLI speaks. Nothing is stored, so a request has the whole history."""
