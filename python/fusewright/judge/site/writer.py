"""Writes the leaderboard as a static site. No file's name comes from a user's text."""

from __future__ import annotations

import collections
import json
import shutil
from pathlib import Path

import jinja2
from markupsafe import Markup

from fusewright.judge import reports
from fusewright.judge.entries import digest
from fusewright.judge.site import chart
from fusewright.judge.store.database import Store
from fusewright.judge.store.ranking import Contest

_TEMPLATES = Path(__file__).with_name("templates")
# Of the task's other kernels, on a kernel's page.
_RIVALS_SHOWN = 10
DOWNLOADS = {
    "task.py": "PyTorch task",
    "candidate.py": "Kernel",
    "candidate.cu": "CUDA source",
    "profile.txt": "PyTorch profile",
    "trace.json": "Chrome trace",
    "nsight.txt": "Nsight Compute profile",
    "transcript.json": "Transcript",
}


def _page_name(contest: Contest) -> str:
    first = contest.first
    return digest(first.hardware, first.task_digest, first.admitted)


def _result_name(result_id: str) -> str:
    return result_id if result_id.isascii() and result_id.isalnum() else digest(result_id)


class _Site:
    def __init__(self, store: Store, folder: Path) -> None:
        self._folder = folder
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_TEMPLATES),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
            undefined=jinja2.StrictUndefined,
        )
        self._templates.globals |= {"reports": reports, "page_name": _page_name, "geometry": chart}
        self._templates.globals |= {"result_name": _result_name}
        self._files: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for result, name, key in store.file_digests():
            self._files[result][name] = key
        self._texts = store.texts()
        self._written: set[str] = set()

    def _write(self, name: str, text: str) -> None:
        with open(f"{self._folder}/{name}", "wb") as file:
            file.write(text.encode(errors="replace"))

    def render(self, template: str, name: str, **values: object) -> None:
        self._write(name, self._templates.get_template(template).render(values))

    def _download(self, name: str, key: str) -> str:
        path = f"files/{_result_name(key)}-{name}"
        if path not in self._written:
            self._written.add(path)
            self._write(path, self._texts[key])
        return path

    def add(self, contest: Contest) -> None:
        page = _page_name(contest)
        self.render("chart.svg", f"tasks/{page}.svg", chart=chart.chart(contest.attempts))
        rows = self._templates.get_template("standings.html")
        everyone, leaders = (
            Markup(rows.render(standings=contest.standings[:most]))
            for most in (None, _RIVALS_SHOWN)
        )
        task = self._texts.get(self._files[contest.first.id].get("task.py", ""), "")
        self.render("task.html", f"tasks/{page}.html", contest=contest, rows=everyone, task=task)
        standings = {each.result.candidate_digest: each for each in contest.standings}
        ids = {result.id for result in contest.attempts}
        for number, result in enumerate(contest.attempts, 1):
            name, files = _result_name(result.id), self._files[result.id]
            self._write(f"kernels/{name}.json", json.dumps(result.as_json()))
            kept = {file: files[file] for file in DOWNLOADS if file in files}
            texts = {file: self._texts[key] for file, key in kept.items()}
            self.render(
                "kernel.html",
                f"kernels/{name}.html",
                contest=contest,
                page=page,
                result=result,
                number=number,
                standing=standings[result.candidate_digest],
                has_parent=result.parent in ids,
                rows=leaders,
                texts=texts,
                downloads=[(DOWNLOADS[f], f, self._download(f, key)) for f, key in kept.items()],
            )


def write(store: Store, contests: list[Contest], folder: Path) -> Path:
    for name in ("tasks", "kernels", "files"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in ("board.css", "board.js"):
        shutil.copyfile(_TEMPLATES / name, folder / name)
    site = _Site(store, folder)
    groups = collections.defaultdict(list)
    for contest in contests:
        site.add(contest)
        groups[contest.first.hardware, contest.first.level].append(contest)
    site.render("index.html", "index.html", groups=groups, contests=contests)
    return folder / "index.html"
