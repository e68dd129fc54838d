"""Refuses other sites' pages. CORS only hides a response from them: a browser still sends their plain POSTs."""

import re
from collections.abc import Collection

from starlette.datastructures import Headers

from .errors import ApiError

# Any other name may be a site's own, which its DNS has pointed at this machine.
_ADDRESS = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")


def check_origin(headers: Headers, allowed: Collection[str]) -> None:
    origin, host = headers.get("origin", ""), headers.get("host", "")
    # Extensions and desktop programs have schemes of their own. Any page can make its origin "null".
    is_page = origin.startswith(("http:", "https:", "null"))
    # Browsers send Sec-Fetch-Site only to loopback and over HTTPS, as to a proxy that serves a front end too.
    is_own = headers.get("sec-fetch-site") == "same-origin" or (origin == f"http://{host}" and _ADDRESS.fullmatch(host))
    if is_page and not (is_own or origin in allowed or "*" in allowed):
        message = f"Pages from {origin:.200} may not use this server. If you trust them, add that to --allowed-origins."
        raise ApiError(403, message, code="origin_not_allowed")
