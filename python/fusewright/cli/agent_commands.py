"""`fusewright serve` and `search`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import sys
import urllib.parse
from pathlib import Path
from typing import Any

from fusewright.agents.workbench import Workbench
from fusewright.cli.judge_commands import (
    add_judging,
    add_task,
    judge_from,
    positive,
    progress,
    task_from,
    temperature,
)
from fusewright.core.files import check_writable, write_whole
from fusewright.core.task_files import TaskError
from fusewright.judge import reports
from fusewright.judge.entries import Origin
from fusewright.judge.sweep import folders


def _url(text: str) -> str:
    parts = urllib.parse.urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise argparse.ArgumentTypeError("it is not a URL, as in http://127.0.0.1:8080/v1")
    return text


def _add_search(commands: Any, common: argparse.ArgumentParser) -> None:
    search = commands.add_parser("search", parents=[common], help="have a model write kernels")
    add, default = search.add_argument, " (default: %(default)s)"
    add_task(search)
    add("--model", required=True, metavar="NAME")
    add("--base-url", type=_url, metavar="URL", help="an OpenAI-compatible endpoint")
    add("--key-variable", default="OPENAI_API_KEY", metavar="NAME", help=f"has the key{default}")
    add("--temperature", type=temperature, help="default: the endpoint's")
    add("--attempts", type=positive(int), default=10, help=f"in all{default}")
    add("--tokens", type=positive(int), default=500_000, help=f"in all{default}")
    add("--minutes", type=positive(float), default=60, help=f"in all{default}")
    add("--reply-tokens", type=positive(int), default=8192, help=f"in one reply{default}")
    add("--reply-seconds", type=positive(float), default=600, help=f"for one reply{default}")
    add("--shown", type=positive(int), default=100_000, help=f"characters of kernels{default}")
    add("--experiment", metavar="NAME", help="the one to go on with (default: the model's name)")
    add("-o", "--output", type=Path, metavar="OUT.py", help="default: TASK_best.py")
    add_judging(search)
    search.set_defaults(act=_search)


def add_commands(commands: Any, common: argparse.ArgumentParser) -> None:
    serve = commands.add_parser("serve", parents=[common], help="offer the judge as MCP tools")
    serve.add_argument("--tasks", type=Path, required=True, metavar="DIR")
    serve.add_argument("--model", help="recorded with each result")
    add_judging(serve)
    serve.set_defaults(act=_serve)
    _add_search(commands, common)


def _require(package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise TaskError(f"this needs the {package} package: pip install 'fusewright[{extra}]'")


def _serve(options: argparse.Namespace) -> int:
    _require("mcp", "serve")
    from fusewright.agents.server import serve

    tasks = folders.tasks_in(options.tasks, dict(options.set), options.dtype)
    serve(
        Workbench(judge_from(options, options.device), tasks, Origin(options.author, options.model))
    )
    return 0


def _search(options: argparse.Namespace) -> int:
    _require("openai", "search")
    from fusewright.agents import endpoint, search

    key, task = endpoint.take_key(options.key_variable), task_from(options)
    if not (key or options.base_url or os.environ.get("OPENAI_BASE_URL")):
        raise TaskError(f"set {options.key_variable}, or give a local server with --base-url")
    if key and not (key.isascii() and key.isprintable()):
        raise TaskError(f"{options.key_variable} holds characters that no key has")
    output = options.output or Path(f"{task.name}_best.py")
    check_writable(output, task.path)
    judge = judge_from(options, options.device)
    judge.options = dataclasses.replace(judge.options, profile=True)
    experiment = options.experiment or options.model
    origin = Origin(options.author, options.model, options.temperature, experiment=experiment)
    seconds = 60 * options.minutes
    searching = search.Search(
        Workbench(judge, [task], origin),
        task,
        endpoint.Endpoint(
            options.model,
            options.base_url,
            key,
            options.temperature,
            options.reply_seconds,
            progress,
        ),
        search.Budget(
            options.attempts, options.tokens, seconds, options.reply_tokens, options.shown
        ),
        progress,
    )
    try:
        with contextlib.redirect_stdout(sys.stderr):
            progress(f"The budget of {searching.run()} is spent.")
        failed = False
    except endpoint.EndpointError as error:
        progress(f"fusewright: {error}")
        failed = True
    baseline = f"Fusewright's result is {reports.headline(searching.baseline())}"
    if best := searching.winner():
        write_whole(output, judge.store.files(best.id)["candidate.py"])
        print(f"Wrote {best.candidate} to {output}: {reports.headline(best)}. {baseline}.")
    else:
        print(f"No attempt beat the baseline. {baseline}.")
    return 2 if failed else 0 if best else 1
