"""Refuses other sites' pages. CORS only hides a response from them: a browser still sends their plain POSTs."""

from collections.abc import Collection

from starlette.datastructures import Headers

from .errors import ApiError


def check_origin(headers: Headers, allowed: Collection[str]) -> None:
    origin = headers.get("origin", "")
    # Extensions and desktop programs have schemes of their own. Any page can make its origin "null".
    is_page = origin.startswith(("http:", "https:", "null"))
    is_own = headers.get("sec-fetch-site") == "same-origin" or origin.partition("://")[2] == headers.get("host")
    # A browser sends JSON to another site only after a preflight, which we or a proxy before us must have allowed.
    was_allowed = headers.get("content-type", "").lower().startswith("application/json")
    if is_page and not (is_own or was_allowed or origin in allowed or "*" in allowed):
        message = f"Pages from {origin:.200} may not use this server. If you trust them, add that to --allowed-origins."
        raise ApiError(403, message, code="origin_not_allowed")
