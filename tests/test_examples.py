"""The examples and the code in the docs, started as users start them."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import trainers

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
WALKTHROUGH = ROOT / "docs/walkthrough.md"


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONWARNINGS"] = "error:The model"  # That is, nothing may run op by op unasked.
    command = [*launcher, "--nproc-per-node=2", *arguments]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


DYING_ONCE = """
import os, runpy, shardplan
save = shardplan.save
def save_and_die(*args, **objects):
    save(*args, **objects)
    if (os.environ["RANK"], objects["step"]) == ("1", 10):
        os.kill(os.getpid(), 9)
shardplan.save = save_and_die
runpy.run_path("examples/finetune_text.py", run_name="__main__")
"""


def test_the_text_example_trains_a_small_model_and_resumes_after_a_kill(tmp_path):
    (tmp_path / "dying.py").write_text(DYING_ONCE)
    arguments = "--model=no-such/model", "--steps=20", "--batch-size=8", "--length=32", f"--checkpoint={tmp_path}/run"
    done = torchrun("--max-restarts=1", tmp_path / "dying.py", *arguments)
    assert re.search("Could not load no-such/model.*from scratch.*Plan for Mesh.*tokens/s", done.stdout, re.DOTALL)
    assert "10/10" in done.stderr
    losses = {int(step): float(loss) for step, loss in re.findall(r"step +(\d+): held-out loss ([\d.]+)", done.stdout)}
    assert losses[0] > losses[10] > losses[20]


def test_the_image_example_learns_the_digits():
    output = torchrun("examples/classify_images.py", "--epochs=4").stdout
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 90


def test_the_moe_example_learns_and_shows_the_load():
    output = torchrun("examples/train_moe.py", "--steps=15", "--experts=5", "--batch-size=2").stdout
    first, last = map(float, re.findall(r": loss ([\d.]+)", output))
    assert last < first - 1 and sum(map(int, re.findall(r"(\d+) tokens, \d+ dropped", output))) == 2 * 2 * 2 * 64


def test_the_chat_example_saves_a_model_that_transformers_loads(tmp_path):
    tokenizer = trainers.tokenizer()
    tokenizer.chat_template = "{% for each in messages %}w1 {{ each.content }} w2 {% endfor %}"
    for each in (tokenizer, base := trainers.decoder()):
        each.save_pretrained(tmp_path / "base")
    done = torchrun("examples/finetune_chat.py", f"--model={tmp_path}/base", "--steps=2", f"--output={tmp_path}/out")
    assert re.search("Plan for Mesh.*Answer: ", done.stdout, re.DOTALL)
    tuned = type(base).from_pretrained(tmp_path / "out").state_dict()
    assert {name.split(".")[-2] for name, x in base.state_dict().items() if not x.equal(tuned[name])} == {
        "q_proj",
        "v_proj",
    }


def run_page(path, folder):
    with contextlib.chdir(folder):
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)), {})


@pytest.mark.parametrize(
    "path",
    [p for p in PAGES if "```python" in p.read_text() and p != WALKTHROUGH],
    ids=lambda p: p.name,
)
def test_the_code_on_a_page_runs(ranks, path, tmp_path):
    ranks(2).run(run_page, path, tmp_path)


def output_of_page(path, folder):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        run_page(path, folder)
    return output.getvalue()


def test_the_walkthrough_shows_what_its_code_prints(new_ranks, tmp_path):
    output = new_ranks(2).run(output_of_page, WALKTHROUGH, tmp_path)[0]
    blocks = re.findall(r"^```text\n(.*?)^```", WALKTHROUGH.read_text(), re.DOTALL | re.MULTILINE)
    assert len(blocks) == 3 and [block for block in blocks if block not in output] == []


@pytest.mark.parametrize(("script", "page"), [("list_ops.py", "ops.md"), ("api_reference.py", "api.md")])
def test_a_generated_page_is_current(script, page):
    made = subprocess.run([sys.executable, ROOT / "scripts" / script], capture_output=True, text=True, check=True)
    assert made.stdout == (ROOT / "docs" / page).read_text(), f"Run: python scripts/{script} > docs/{page}"
