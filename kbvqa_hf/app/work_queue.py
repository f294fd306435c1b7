"""The queue through which the page and the HTTP endpoint share the models."""

import logging
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from anyio import CapacityLimiter, to_thread

MAX_PENDING_JOBS = 32
"""Fewer than the 40 events that Gradio runs at once, so that a full queue does not block the page's other events."""

logger = logging.getLogger(__name__)


class JobError(Exception):
    """A job failed or was rejected. The message may be shown to the user who submitted it."""

    def __init__(self, message: str, status: HTTPStatus) -> None:
        super().__init__(message)
        self.status = status


class WorkQueue:
    """Runs jobs in a worker thread, one at a time and in order of submission."""

    def __init__(self) -> None:
        self._limiter = CapacityLimiter(1)
        self._pending_count = 0

    async def run_job[**Parameters, Result](
        self, job: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        """Return the result of `job(*args, **kwargs)`.

        Raises:
            JobError: If the queue is full or `job` raises. Only the message of a `ValueError`, which describes invalid
                input, is passed on. Any other error may name the server's paths or hosts, and is logged.
        """
        if self._pending_count >= MAX_PENDING_JOBS:
            raise JobError("Too many questions are waiting. Try again shortly.", HTTPStatus.TOO_MANY_REQUESTS)
        self._pending_count += 1
        try:
            return await to_thread.run_sync(partial(job, *args, **kwargs), limiter=self._limiter)
        except ValueError as error:
            raise JobError(str(error), HTTPStatus.UNPROCESSABLE_CONTENT) from error
        except Exception as error:
            logger.exception("A request failed.")
            raise JobError("The server failed. Its log has the cause.", HTTPStatus.INTERNAL_SERVER_ERROR) from error
        finally:
            self._pending_count -= 1
