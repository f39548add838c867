"""Errors in the format of the OpenAI API."""

import logging
from typing import Any

from fastapi.responses import JSONResponse

from ...protocols.errors import AccessError, HiveError, InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 503: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    # OpenAI clients retry a 409 by default, but these conflicts are permanent.
    409: {"X-Should-Retry": "false"},
    429: {"Retry-After": "1"},
}

log = logging.getLogger("latenthive.serve")


class ApiError(HiveError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def to_json(self) -> dict[str, Any]:
        error_type = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.to_json(), self.status, _HEADERS.get(self.status))


def make_invalid_value_error(param: str, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def to_api_error(error: HiveError) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, AccessError):
        return ApiError(403, "permission_denied", str(error))
    if isinstance(error, InputError):
        return ApiError(400, "invalid_request", str(error))
    log.error("A request failed: %s", error)
    return ApiError(503, "service_unavailable", str(error))
