"""Errors in OpenAI's shape."""

from typing import Any

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else _TYPES.get(self.status, "invalid_request_error")
        )
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def hung_up() -> ApiError:
    return ApiError(499, "The client hung up.")


def too_slow(num_tokens: int) -> ApiError:
    return ApiError(408, f"The client fell more than {num_tokens} tokens behind.")


def queue_full() -> ApiError:
    return ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
