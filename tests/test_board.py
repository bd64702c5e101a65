"""The ranking, and its site in a browser."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.cli.main import main
from fusewright.judge.site import chart
from fusewright.judge.store import ranking
from fusewright.judge.store.database import Store
from judging import made_up

HOSTILE = "</code></title><img src=x onerror='document.title=1'><script>document.title=1</script>"
SOURCE = f'import torch  # {HOSTILE}\nCUDA = """\n__global__ void f() {{ return; }}\n"""\n'


def ranks(*results):
    [contest] = ranking.contests(list(results))
    return [(standing.result.candidate, standing.rank) for standing in contest.standings]


def test_ties_share_a_rank_and_wrong_kernels_have_none():
    results = made_up("wrong"), made_up("c", 1.05), made_up("b", 1.02), made_up("a", 1)
    assert ranks(*results) == [("a", 1), ("b", 1), ("c", 3), ("wrong", None)]
    assert ranks(made_up("a", 1, spread=0.3), made_up("b", 1.1)) == [("a", 1), ("b", 1)]
    assert ranks(made_up("a", 1), made_up("b", 90, spread=200)) == [("a", 1), ("b", 2)]


def test_judging_a_source_again_gains_nothing():
    lucky = [made_up("a", runtime) for runtime in (2, 0.5, 2)]
    assert ranks(*lucky, made_up("b", 1)) == [("b", 1), ("a", 2)]
    assert ranks(made_up("a"), made_up("a", 1)) == [("a", None)]


@pytest.mark.parametrize("field", ["hardware", "task_digest", "admitted"])
def test_unlike_results_are_never_mixed(field):
    contests = ranking.contests([made_up("a", 1), made_up("b", 2, **{field: "half"})])
    assert [contest.standings[0].rank for contest in contests] == [1, 1]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.none() | st.floats(1e-4, 1e5), min_size=1, max_size=30))
def test_ranks_follow_time_and_the_chart_holds_every_attempt(runtimes):
    results = [made_up(str(number), runtime) for number, runtime in enumerate(runtimes)]
    ranked = [(runtimes[int(name)], rank) for name, rank in ranks(*results) if rank]
    assert ranked == sorted(ranked)
    assert [rank for _, rank in ranked] == sorted(rank for _, rank in ranked)
    drawn = chart.chart(results)
    assert "1" in [label for _, label in drawn.speedups]
    for (_, y, _), runtime in zip(drawn.points, runtimes, strict=True):
        assert chart.TOP <= y <= chart.BOTTOM if runtime else y == chart.UNTIMED


@pytest.fixture
def database(tmp_path):
    files = {"task.py": HOSTILE, "candidate.py": SOURCE, "profile.txt": "a profile"}
    named = {"task": HOSTILE, "level": 1, "problem_id": 10, "author": "\x1b[2J", "files": files}
    first = made_up("../../slow", 4, **named)
    Store(tmp_path / "board.db").add(
        first,
        made_up(HOSTILE, message=HOSTILE, notes=[HOSTILE], **named),
        made_up("fast", 0.5, model="a model", temperature=0.7, parent=first.id, **named),
        made_up("other", 2, task="2_Softmax", task_digest="2", level=1, problem_id=2),
        made_up("wrong", task="Unsolved", task_digest="3", hardware="Another card"),
    )
    return str(tmp_path / "board.db")


def test_the_printed_ranking(database, capsys):
    assert main(["board", "--db", database]) == 0
    printed = capsys.readouterr().out
    assert printed.index("2_Softmax") < printed.index("fast") < printed.index("../../slow")
    assert "Unsolved on Another card" in printed
    assert "\x1b" not in printed


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = driver.chromium.launch(executable_path=chromium, args=offline)
        yield browser.new_context(offline=True).new_page()
        browser.close()


def test_the_site_in_chromium(database, tmp_path, page):
    assert main(["board", "--db", database, "--html", str(tmp_path / "site")]) == 0
    faults, requests = [], []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "site/index.html").as_uri())
    tasks = page.locator("tbody tr:visible td:first-child")
    assert tasks.all_inner_texts() == ["2_Softmax", HOSTILE, "Unsolved"]
    page.get_by_role("button", name="Time").first.click()
    assert tasks.all_inner_texts() == [HOSTILE, "2_Softmax", "Unsolved"]
    page.get_by_role("searchbox").fill("no such thing")
    assert page.get_by_text("No results.").is_visible()
    page.get_by_role("searchbox").fill("A MODEL")
    assert tasks.all_inner_texts() == [HOSTILE]

    tasks.locator("a").click()
    assert page.title() == HOSTILE
    assert page.locator("tbody td:first-child").all_inner_texts() == ["1", "2", "-"]
    page.locator("tbody a").last.click()
    assert page.locator(".message").inner_text() == HOSTILE
    page.get_by_role("link", name="fast").click()
    page.wait_for_load_state()
    assert page.locator("code").first.text_content() == SOURCE
    assert page.locator(".keyword").all_inner_texts()[:3] == ["import", "__global__", "void"]
    assert page.locator("img").evaluate("image => image.naturalWidth") == chart.WIDTH
    assert all(text in page.locator("main").inner_text() for text in ("16.00x", "a model", "0.7"))
    links = page.locator(".downloads a").evaluate_all("links => links.map(link => link.pathname)")
    evaluation, *files = (Path(link).read_text() for link in links)
    assert (json.loads(evaluation)["candidate"], files) == ("fast", [HOSTILE, SOURCE, "a profile"])
    page.locator("dd a").click()
    assert page.locator("h1").inner_text() == "../../slow correct"
    assert faults == []
    assert all(url.startswith((tmp_path / "site").as_uri()) for url in requests)
