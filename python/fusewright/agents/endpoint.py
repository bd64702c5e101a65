"""A language model behind an OpenAI-compatible endpoint."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import openai

from fusewright.core.trees import map_leaves

_MOST_TRIES = 8
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 60
_TRANSIENT_STATUSES = (408, 409, 429)
_ABOUT_TOOLS = re.compile(r"\btool", re.I)
# For an endpoint that reports no usage. Code takes fewer characters a token than prose.
CHARACTERS_A_TOKEN = 3
# A shorter key is a placeholder for a local server, and may well be a word of the reply.
_SHORTEST_SECRET = 8

Message = dict[str, Any]


class EndpointError(Exception):
    """The endpoint cannot be used, and trying again would not help."""


class TooLongError(EndpointError):
    """The conversation does not fit the model's context."""


class OutOfTimeError(Exception):
    pass


def take_key(variable: str) -> str | None:
    """Also blanks it in the block that /proc shows of this process's environment."""
    key = os.environ.get(variable)
    if key:
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        if address := getenv(os.fsencode(variable)):
            ctypes.memset(address, ord("*"), len(os.fsencode(key)))
        del os.environ[variable]
    return key and key.strip()


@dataclass
class Answer:
    text: str
    # Each call's id, tool and arguments in JSON.
    calls: list[tuple[str, str, str]]
    is_cut_off: bool
    tokens: int
    # What to send back as the assistant's turn.
    message: Message


def _turn(given: Any, text: str, calls: list[tuple[str, str, str]]) -> Message:
    """With the endpoint's own fields, since some want their reasoning or its signature back."""
    extra = {name: x for name, x in (getattr(given, "model_extra", None) or {}).items() if x}
    listed = [x for x in getattr(given, "tool_calls", None) or [] if getattr(x, "function", None)]
    repeated = [
        (call.model_extra or {})
        | {"id": number, "type": "function"}
        | {"function": (call.function.model_extra or {}) | {"name": name, "arguments": arguments}}
        for call, (number, name, arguments) in zip(listed, calls, strict=True)
    ]
    return (
        extra | {"role": "assistant", "content": text} | ({"tool_calls": repeated} if calls else {})
    )


def estimated_tokens(value: object) -> int:
    return len(json.dumps(value)) // CHARACTERS_A_TOKEN


def _may_pass(error: openai.APIStatusError) -> bool:
    return bool(error.status_code >= 500 or error.status_code in _TRANSIENT_STATUSES)


class Endpoint:
    def __init__(
        self,
        model: str,
        base_url: str | None,
        key: str | None,
        temperature: float | None,
        patience: float,
        tell: Callable[[str], None],
    ) -> None:
        self._client = openai.OpenAI(base_url=base_url, api_key=key or "none", max_retries=0)
        self._key, self._patience, self._tell = key or "", patience, tell
        self._fixed: dict[str, Any] = {"model": model}
        self._fixed |= {} if temperature is None else {"temperature": temperature}
        self._takes_tools, self._limit_name = True, "max_tokens"

    def _without_key(self, text: object) -> str:
        said = text if isinstance(text, str) else "" if text is None else json.dumps(text)
        return said.replace(self._key, "[API key]") if len(self._key) >= _SHORTEST_SECRET else said

    def _answer(self, completion: Any, messages: list[Message]) -> Answer:
        """The client does not validate a reply, so any part of it may be missing."""
        choice = (getattr(completion, "choices", None) or [None])[0]
        message, clean = getattr(choice, "message", None), self._without_key
        calls = [
            (
                clean(call.id) or f"call{n}",
                clean(call.function.name),
                clean(call.function.arguments),
            )
            for n, call in enumerate(getattr(message, "tool_calls", None) or [])
            if getattr(call, "function", None)
        ]
        text = clean(getattr(message, "content", None))
        tokens = getattr(getattr(completion, "usage", None), "total_tokens", None)
        if not isinstance(tokens, int) or tokens <= 0:
            tokens = estimated_tokens([messages, text, calls])
        turn = map_leaves(
            lambda x: clean(x) if isinstance(x, str) else x, _turn(message, text, calls)
        )
        return Answer(text, calls, getattr(choice, "finish_reason", None) == "length", tokens, turn)

    def _adapt(self, error: openai.APIStatusError, said: str) -> bool:
        """Returns whether to ask again in another way."""
        if re.search(
            r"context.{0,12}(length|size|window)|too (long|large|many tokens)", said, re.I
        ):
            if error.status_code != 429:
                raise TooLongError(said) from None
        elif self._limit_name == "max_tokens" and "max_completion_tokens" in said:
            self._limit_name = "max_completion_tokens"
            return True
        elif self._takes_tools and not _may_pass(error) and _ABOUT_TOOLS.search(said):
            self._takes_tools = False
            return True
        return False

    def ask(
        self, messages: list[Message], tools: list[Message], most: int, deadline: float
    ) -> Answer:
        """`most` is in tokens, and `deadline` by time.monotonic."""
        # A server that lacks tools may say so with a 500. Only this request then does without.
        failures_on_tools = 0
        for tried in range(_MOST_TRIES):
            if (left := deadline - time.monotonic()) <= 0:
                raise OutOfTimeError
            request = self._fixed | {"messages": messages, self._limit_name: most}
            request |= {"tools": tools} if self._takes_tools and failures_on_tools < 2 else {}
            wait = min(_FIRST_WAIT_SECONDS * 2**tried, _LONGEST_WAIT_SECONDS)
            try:
                timeout = min(left, self._patience)
                completion = self._client.chat.completions.create(**request, timeout=timeout)
                return self._answer(completion, messages)
            except openai.APIStatusError as error:
                said = self._without_key(str(error))[:500]
                if self._adapt(error, said):
                    continue
                failures_on_tools += error.status_code >= 500 and bool(_ABOUT_TOOLS.search(said))
                if not _may_pass(error):
                    raise EndpointError(f"the endpoint refused the request: {said}") from None
                with contextlib.suppress(ValueError):
                    wait = max(wait, float(error.response.headers.get("retry-after", "")))
            except (openai.APIError, ValueError) as error:
                said = self._without_key(str(error))[:500]
            self._tell(f"{said} Trying again in {wait:g} s.")
            time.sleep(max(0, min(wait, deadline - time.monotonic())))
        raise EndpointError(f"the endpoint failed {_MOST_TRIES} times running: {said}")
