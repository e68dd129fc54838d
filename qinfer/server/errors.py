"""Errors, and their shape in each API."""

import json
from typing import Any

from fastapi import Response

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPICS_KINDS = _KINDS | {404: "not_found_error", 413: "request_too_large"}
_KOBOLDS_KINDS = {401: "unauthorized", 403: "forbidden", 404: "not_found", 429: "service_unavailable"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def in_openais_shape(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def in_anthropics_shape(self) -> dict[str, Any]:
        kind = _ANTHROPICS_KINDS.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def in_kobolds_shape(self) -> dict[str, Any]:
        kind = _KOBOLDS_KINDS.get(self.status, "server_error" if self.status >= 500 else "bad_input")
        # SillyTavern looks under `error` if it has asked for a stream.
        return {"detail": {"msg": str(self), "type": kind}, "error": {"message": str(self)}}

    def response(self, path: str) -> Response:
        """Return the response in the shape of the API that the path belongs to."""
        if path.startswith("/v1/messages"):
            body = self.in_anthropics_shape()
        else:
            body = self.in_kobolds_shape() if path.startswith("/api/") else self.in_openais_shape()
        return json_response(body, self.status, _HEADERS.get(self.status))


class PromptTooLongError(ApiError):
    """Clients shorten a chat when they find OpenAI's code or words, or Anthropic's words. This has all of them."""

    def __init__(self, tokens: int, context: int, param: str, is_estimate: bool = False) -> None:
        note = ", by an estimate from its start" if is_estimate else ""
        if tokens == context:
            tokens, note = tokens + 1, ", with one for the answer"
        message = (
            f"This model's maximum context length is {context} tokens. "
            f"However, the prompt is too long: {tokens} tokens > {context} maximum{note}. "
            f"Please reduce the length of the {param}."
        )
        super().__init__(400, message, param, "context_length_exceeded")


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a JSON response in ASCII, since a request's text may hold a lone surrogate, which UTF-8 cannot encode."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, media_type="application/json")
