"""Schemathesis, through a real lease and a real hold. `EXAMPLES` sets how hard it tries."""

import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
ENDS_A_HANDLE = "leases_release|leases_discard|leases_write_done"
NEVER_ENDS = "files_watch"
PARTS = {
    "through a lease or a hold": [
        "--include-path-regex",
        "^/v1/(leases|holds)/",
        "--exclude-operation-id-regex",
        f"{ENDS_A_HANDLE}|{NEVER_ENDS}",
    ],
    # The events never end.
    "the rest": ["--exclude-path-regex", "^/v1/(leases|holds)/[^/]*/(?!release|discard)|^/v1/events"],
}


@pytest.mark.parametrize("part", PARTS)
def test_no_request_gets_a_server_error_or_an_undescribed_answer(serve, tmp_path, part):
    url = serve(SANDBOX__EXEC_TIMEOUT="2s", SANDBOX__MAX_DEFER="0", ACQUIRE_TIMEOUT="1s", MAX_SANDBOXES="500")
    api = httpx2.Client(base_url=url, headers={"Authorization": "Bearer test"}, timeout=60, trust_env=False)
    api.post("/v1/scopes/known/exec", json={"command": "echo text > notes.txt"}).raise_for_status()
    lease = api.post("/v1/leases", json={"scope": "leased"}).json()["id"]
    hold = api.post(f"/v1/leases/{lease}/holds", json={"label": "fuzz"}).json()["id"]
    api.post(f"/v1/leases/{lease}/processes", json={"name": "done", "command": "echo done"}).raise_for_status()
    known = {"lease": lease, "hold": hold, "scope": "known", "snapshot": "latest"}
    config = "".join(f'"path.{name}" = "{value}"\n' for name, value in known.items())
    (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{config}")
    argv = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{url}/openapi.json",
        "-H",
        "Authorization: Bearer test",
    ]
    options = ["--checks", CHECKS, "--seed", "1", "--max-examples", os.environ.get("EXAMPLES", "5"), "--no-color"]
    phases = ["--phases", "examples,coverage,fuzzing" if "EXAMPLES" in os.environ else "examples,fuzzing"]
    env = os.environ | {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzzing_hooks.py")),
        "NO_PROXY": "127.0.0.1",
    }
    run = subprocess.run(
        [*argv, *options, *phases, *PARTS[part]], cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    print(run.stdout[-1500:] if run.returncode == 0 else run.stdout + run.stderr)
    assert run.returncode == 0
    api.post(f"/v1/leases/{lease}/release")
