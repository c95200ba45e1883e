"""A client that openapi-python-client makes from the document, with its default settings."""

import importlib
import io
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx2


def tar_of(name, content):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
    return io.BytesIO(packed.getvalue())


def test_a_generated_client_moves_bytes_both_ways(serve, tmp_path, monkeypatch):
    url = serve()
    spec = httpx2.get(f"{url}/openapi.json", headers={"Authorization": "Bearer test"}, trust_env=False)
    (tmp_path / "openapi.json").write_bytes(spec.content)
    programs = Path(sys.executable).parent
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    options = ["--path", "openapi.json", "--meta", "none", "--output-path", "generated", "--fail-on-warning"]
    subprocess.run([programs / "openapi-python-client", "generate", *options], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    generated, models, types = (importlib.import_module(f"generated{name}") for name in ["", ".models", ".types"])
    client = generated.AuthenticatedClient(url, "test", timeout=120, httpx_args={"trust_env": False})

    def call(operation, *path, **rest):
        module = importlib.import_module(f"generated.api.{operation.split('_')[0]}.{operation}")
        response = module.sync_detailed(*path, client=client, **rest)
        assert response.status_code < 300, response.content
        return response.parsed

    content = bytes(range(256))
    call("history_import", "a", body=types.File(tar_of("imported", content)))
    assert call("history_read", "a", "latest", path="imported").payload.read() == content
    lease = call("leases_acquire", body=models.AcquireRequest(scope="a")).id
    call("files_put_tar", lease, body=types.File(tar_of("unpacked", content)))
    call("files_write", lease, path="written", body=types.File(io.BytesIO(content)))
    for name in ["imported", "unpacked", "written"]:
        assert call("files_read", lease, path=name).payload.read() == content
    assert len(call("files_list", lease)) == 3
    downloaded = call("files_get_tar", lease)
    call("leases_release", lease, wait=True)
    for archive in [downloaded, call("history_export", "a", "latest")]:
        with tarfile.open(fileobj=archive.payload) as tar:
            assert {Path(name).name for name in tar.getnames()} >= {"imported", "unpacked", "written"}
    assert "holdover_sandboxes" in call("operations_metrics")
