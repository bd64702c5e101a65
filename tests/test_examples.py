import re
import subprocess
import sys

import pytest

from support import ROOT


def printed_by(name, picture, *options):
    pytest.importorskip("matplotlib")
    command = [sys.executable, ROOT / "examples" / name, "--output", picture, *options]
    printed = subprocess.check_output(command, text=True, timeout=300)
    assert picture.read_bytes().startswith(b"\x89PNG")
    return printed


@pytest.mark.slow
def test_cvae_digits(tmp_path):
    pytest.importorskip("sklearn")
    printed = printed_by("cvae_digits.py", tmp_path / "digits.png", "--epochs", "3")
    assert float(re.search(r"at most (.*)%", printed)[1]) < 0.1


@pytest.mark.slow
def test_train_gpt(tmp_path):
    printed = printed_by("train_gpt.py", tmp_path / "losses.png", "--updates", "12")
    assert float(re.search(r"at most (.*)%", printed)[1]) < 0.1
    assert float(re.search(r"fused: loss (.*),", printed)[1]) < 4.5


@pytest.mark.slow
def test_eight_schools(tmp_path):
    printed = printed_by("eight_schools.py", tmp_path / "schools.png", "--chains", "64")
    assert float(re.search(r"^mu +(\S+)", printed, re.MULTILINE)[1]) == pytest.approx(4.4, abs=0.2)


def run_pretrained(name, *options):
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "examples" / name, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    if "cannot load" in done.stderr:
        pytest.skip("cannot download the model")
    assert "FallbackWarning" not in done.stderr
    return done


@pytest.mark.pretrained
@pytest.mark.slow
def test_generate():
    printed = run_pretrained("generate.py", "Name France's capital.", "--tokens", "10").stdout
    assert re.search(r"(?s)Paris.*tokens are the same.*eager \S+ tokens a second, fused", printed)


@pytest.mark.pretrained
@pytest.mark.slow
def test_embed_text():
    done = run_pretrained("embed_text.py")
    assert re.search(r"The cat slept.*\n.*A kitten naps", done.stdout)
    assert float(re.search(r"from eager: (\S+)", done.stdout)[1]) < 1e-5
    assert re.search(r"eager \S+ ms, fused \S+ ms", done.stdout)
