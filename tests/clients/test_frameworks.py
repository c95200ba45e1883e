"""Other people's suites, unchanged, and their frameworks with scripted models."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import PYTHON, WORK
from holdover import Holdover

OUTSIDE = Path(__file__).with_name("outside")


def run_suite(name, environment, tmp_path, *options):
    """The names of the tests that passed, and of all others. A skipped one is among the others."""
    report = tmp_path / "report.xml"
    argv = [sys.executable, "-Bm", "pytest", "-qp", "no:cacheprovider", "--noconftest", f"--junit-xml={report}"]
    subprocess.run([*argv, OUTSIDE / name, *options], env=environment, check=False)
    cases = list(ElementTree.parse(report).iter("testcase"))
    others = {case.get("name") for case in cases if {it.tag for it in case} & {"failure", "error", "skipped"}}
    return {case.get("name") for case in cases} - others, others


def test_langchains_suite(environment, configure, tmp_path):
    configure(SANDBOX__IMAGE=PYTHON, SANDBOX__USER="agent")
    passed, others = run_suite("langchain_suite.py", environment, tmp_path)
    assert (len(passed), others) == (86, set())


@pytest.mark.parametrize("newest", [False, True])
def test_a_deep_agents_second_turn_sees_the_firsts_files(environment, configure, newest):
    configure(SANDBOX__IMAGE=PYTHON)
    env = environment | ({"PYTHONPATH": str(WORK / "newest")} if newest else {})
    version, *answers = subprocess.check_output(
        [sys.executable, OUTSIDE / "deep_agent.py"], env=env, text=True
    ).splitlines()
    assert version.startswith("0.6.") != newest
    assert [answer.split()[1] for answer in answers] == ["success"] * 6, answers
    assert all(text in answer for text, answer in zip(["two", "two", "notes", "notes"], answers[2:], strict=True)), (
        answers
    )


def test_inspects_suite(environment, configure, tmp_path):
    configure(SANDBOX__IMAGE=PYTHON, SANDBOX__USER="agent")
    passed, others = run_suite("inspect_suite.py", environment, tmp_path)
    assert (len(passed), others) == (50, set())


EVAL = """
import anyio
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

arrived, everybody = [], anyio.Event()

@solver
def read_own_file():
    async def solve(state, generate):
        state = await generate(state)
        await sandbox().exec(["cp", "given", "/etc/made"])
        arrived.append(state.sample_id)
        if len(arrived) == 8:
            everybody.set()
        await everybody.wait()
        state.output.completion = await sandbox().read_file("/etc/made")
        return state
    return solve

samples = [Sample("go", target=f"word-{n}", files={"given": f"word-{n}"}) for n in range(8)]
task = Task(samples, solver=read_own_file(), scorer=includes(), sandbox="holdover", time_limit=120)
(log,) = eval(task, model="mockllm/model", display="none", log_dir="logs")
print(log.status, log.results.completed_samples, log.results.scores[0].metrics["accuracy"].value)
"""


def test_an_eval_runs_eight_samples_at_once_and_leaves_nothing(environment, configure, tmp_path):
    env = environment | {"XDG_DATA_HOME": str(tmp_path / "inspect")}
    said = subprocess.check_output([sys.executable, "-c", EVAL], env=env, cwd=tmp_path, text=True)
    assert said.split()[-3:] == ["success", "8", "1.0"]
    with Holdover() as holdover:
        assert holdover.scopes() == []
