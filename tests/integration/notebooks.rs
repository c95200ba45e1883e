//! Notebook cells, on Debian's ipykernel.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use holdover::{Cell, CellEvent, CellOutput, Sandbox};
use reqwest::Method;
use serde_json::json;

use crate::support::*;

const FOR_EVER: &str = "import time\nopen('begun', 'w').close()\ntime.sleep(600)";

/// The text of the cell's one result.
async fn value(sandbox: &Sandbox, cell: impl Into<Cell>) -> String {
    let output = sandbox.run_code(cell).await.unwrap();
    assert_eq!((&output.status.error, output.results.len()), (&None, 1), "{output:?}");
    output.results[0]["text/plain"].as_str().unwrap().to_owned()
}

fn error_name(output: &CellOutput) -> &str {
    output.status.error.as_ref().map_or("", |error| &error.name)
}

#[tokio::test]
async fn state_lasts_through_releases_and_contexts_are_separate() {
    as_each_user(PYTHON, "", async |holdover, lease| {
        // A file of the user's must not stand in for a module that the bridge needs.
        lease.write("tempfile.py", "raise SystemExit(9)").await.unwrap();
        let first = "import sys\nx = 20\nprint('é', end='')\nprint('oh', file=sys.stderr)";
        let first = lease.run_code(first).await.unwrap();
        assert_eq!((&*first.stdout, &*first.stderr), ("é", "oh\n"));
        assert_eq!((first.status.new_kernel, first.status.execution_count), (true, Some(1)));
        let other = lease.run_code(Cell::new("x").context("other")).await.unwrap();
        assert!(error_name(&other) == "NameError" && other.status.new_kernel);
        let traceback = other.status.error.unwrap().traceback;
        assert!(traceback.contains("'x' is not defined") && !traceback.contains('\x1b'));

        lease.run_code("open('made', 'w').write('by a cell')").await.unwrap();
        let scope = lease.scope().clone();
        lease.release().await.unwrap();
        assert_eq!(saved(holdover, scope.name(), "latest", "made").await, "by a cell");
        let lease = holdover.acquire(scope.clone()).env("KEY", "it's \"é\"\n").await.unwrap();
        let again = lease.run_code("import os\nprint(x + 1, os.environ['KEY'])").await.unwrap();
        assert_eq!(again.stdout, "21 it's \"é\"\n\n");
        assert_eq!((again.status.new_kernel, again.status.execution_count), (false, Some(3)));
        let rich = "from IPython.display import *\ndisplay(HTML('<b>'), JSON({'a': 1}))\n2";
        let rich = lease.run_code(rich).await.unwrap().results;
        assert_eq!(rich[0]["text/html"], "<b>");
        assert_eq!(
            (&rich[1]["application/json"], &rich[2]["text/plain"]),
            (&json!({"a": 1}), &json!("2"))
        );

        // Cells of one context take turns, and other contexts do not wait for them.
        let add = || lease.run_code("n = x; import time; time.sleep(0.01); x = n + 1");
        futures_util::future::try_join_all((0..10).map(|_| add())).await.unwrap();
        let wait = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nx";
        let go = lease.run_code(Cell::new("open('go', 'w').close()").context("other"));
        assert_eq!(tokio::join!(value(&lease, wait), go).0, "30");

        drop(lease);
        let lease = holdover.acquire(scope.clone()).await.unwrap();
        assert_eq!(value(&lease, "'KEY' in os.environ").await, "False");
        assert_eq!(
            code(lease.run_code(Cell::new("x").context("other").language("r")).await),
            "invalid_request"
        );
        lease.process("kernel:python").stop().await.unwrap();
        assert!(lease.run_code("").await.unwrap().status.new_kernel);
        lease.release().await.unwrap();
        holdover.rollback(&scope, 1).await.unwrap();
        let lease = holdover.acquire(scope).await.unwrap();
        assert!(lease.run_code("").await.unwrap().status.new_kernel);
    })
    .await;
}

#[tokio::test]
async fn a_cell_that_times_out_or_is_given_up_is_interrupted_and_its_kernel_kept() {
    let rig = Rig::on(PYTHON, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.run_code("import time; x = 1").await.unwrap();
    for (code, millis) in [(FOR_EVER, 300), (FOR_EVER, 1), ("while True: x = 1", 50)] {
        let output =
            lease.run_code(Cell::new(code).timeout(Duration::from_millis(millis))).await.unwrap();
        assert!(output.status.timed_out && error_name(&output) == "TimeoutError", "{output:?}");
        assert_eq!(value(&lease, "x").await, "1");
    }

    // Its caller goes, and what it then cleans up is in the receipt.
    let careful =
        "try:\n print(flush=True); time.sleep(600)\nfinally: open('tidied', 'w').write('yes')";
    let mut running = lease.stream_code(careful).await.unwrap();
    assert_eq!(running.next().await.unwrap().unwrap(), CellEvent::Stdout("\n".into()));
    drop(running);
    assert!(!lease.release().await.unwrap().forced);
    assert_eq!(saved(&holdover, "a", "latest", "tidied").await, "yes");

    // Its lease is taken away.
    let lease = acquire(&holdover, "a").await;
    sh(&lease, "rm tidied").await;
    let mut running = lease.stream_code(careful).await.unwrap();
    running.next().await.unwrap().unwrap();
    holdover.release(&scope("a")).await.unwrap();
    assert_eq!(code(running.try_collect::<Vec<_>>().await), "lease_ended");
    let lease = acquire(&holdover, "a").await;
    until_exists(&lease, "tidied").await;
    assert_eq!(value(&lease, "x").await, "1");

    // Its bridge takes no input.
    let pid = lease.process("kernel:python").info().await.unwrap().pid;
    sh(&lease, &format!("kill -STOP {pid}")).await;
    let large = lease.run_code(format!("#{}", "x".repeat(3 << 20)));
    assert!(tokio::time::timeout(Duration::from_millis(500), large).await.is_err());
    assert!(lease.run_code("import time").await.unwrap().status.new_kernel);

    let deaf = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(600)";
    let output = lease.run_code(Cell::new(deaf).timeout(Duration::from_secs(4))).await.unwrap();
    assert!(output.status.timed_out && error_name(&output) == "KernelDied", "{output:?}");
    assert!(lease.run_code("1").await.unwrap().status.new_kernel);
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_kernel_that_dies_is_reported_and_replaced() {
    let rig = Rig::on(PYTHON, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    for (last_words, how) in [
        ("subprocess.Popen(['sleep', '600']); os._exit(3)", "exited with 3"),
        ("os.kill(os.getpid(), 11)", "signal 11"),
        ("os.kill(os.getppid(), 9); time.sleep(600)", "signal 9"),
    ] {
        let code =
            format!("import os, subprocess, time\nopen('runs', 'a').write('.')\n{last_words}");
        let output = lease.run_code(code).await.unwrap();
        let error = output.status.error.unwrap();
        assert!(output.status.new_kernel && error.name == "KernelDied", "{error:?}");
        assert!(error.value.contains(how), "{error:?}");
    }
    assert_eq!(sh(&lease, "cat runs").await, "...", "no cell runs twice");

    let pid = value(&lease, "import os; os.getpid()").await;
    assert_eq!(sh(&lease, "pgrep -c sleep || pgrep -cf ipykernel").await, "0\n1");
    sh(&lease, &format!("kill -9 {pid}")).await;
    lease.process("kernel:python").wait(None).await.unwrap();
    let next = lease.run_code("1").await.unwrap().status;
    assert!(next.new_kernel && next.error.is_none(), "{next:?}");
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn output_is_bounded_and_says_when_it_was_cut() {
    let rig = Rig::on(PYTHON, "sandbox.max_output = '100KB'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let run = async |code: &str| lease.run_code(code).await.unwrap();
    // The kernel forwards a program's output on a thread that its cell outruns.
    let slowly = "import os, sys, time\nwrite = sys.stdout.write
sys.stdout.write = lambda text: time.sleep(0.1) or write(text)\nos.write(1, b'o' * 3000)";
    assert_eq!(run(slowly).await.stdout, "o".repeat(3000));
    run("sys.stdout.write = write").await;
    let whole = run("print('x' * 99_999)").await;
    assert_eq!((whole.stdout.len(), whole.status.truncated), (100_000, false));
    let cut = run("print('é' * 20_000_000); 7").await;
    assert_eq!((cut.stdout.len(), cut.status.truncated), (100_000, true));
    assert_eq!(cut.results[0]["text/plain"], "7");
    let dropped = run("display('a'); display('x' * 200_000); display('x' * 9_000_000); 'z'").await;
    assert_eq!((dropped.results.len(), dropped.status.truncated), (2, true));
    let error = run("raise ValueError('\\0' * 9_000_000)").await.status.error.unwrap();
    assert!(error.name == "ValueError" && error.value.len() < 100_000);

    let flood = Cell::new("while True: print('x' * 100)").timeout(Duration::from_secs(4));
    let flood = lease.run_code(flood).await.unwrap();
    assert!(flood.status.truncated && error_name(&flood) == "TimeoutError", "{:?}", flood.status);
    assert_eq!(value(&lease, format!("len('{}')", "é".repeat(1 << 20))).await, "1048576");
    assert_eq!(code(lease.run_code(" ".repeat(5 << 20)).await), "invalid_request");
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_sandbox_without_a_kernel_says_what_to_install() {
    let rig = Rig::on(PYTHON, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let packages = "/usr/lib/python3/dist-packages";
    for (damage, language, advice) in [
        ("true".into(), "julia", "no Jupyter kernel for 'julia' (it has: python)"),
        (
            format!("echo 'import gone' > {packages}/ipykernel_launcher.py"),
            "python",
            "No module named 'gone'",
        ),
        (format!("mv {packages}/jupyter_client /tmp"), "python", "pip install ipykernel"),
        ("rm /usr/bin/python3".into(), "python", "has no `python3`"),
    ] {
        sh(&lease, &damage).await;
        let error = lease.run_code(Cell::new("1").language(language)).await.unwrap_err();
        assert!(
            error.code() == "kernel_unavailable" && error.to_string().contains(advice),
            "{error}"
        );
        assert_eq!(lease.processes().await.unwrap(), []);
    }
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn cells_run_over_http_and_as_a_tool_that_returns_images() {
    let rig = Rig::on(PYTHON, "").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let path = format!("{lease}/code");
    let count = || {
        let code = json!({"code": "n = globals().get('n', 0) + 1; print('hi'); n"});
        server.request(Method::POST, &path).json(&code)
    };
    for _ in 0..2 {
        assert_eq!(
            Answer::to(count().header("idempotency-key", "once")).await.expect(200),
            json!({
                "results": [{"text/plain": "1"}], "stdout": "hi\n", "stderr": "", "error": null,
                "execution_count": 1, "new_kernel": true, "timed_out": false, "truncated": false,
            })
        );
    }
    let mut events = Sse::open(count()).await;
    assert_eq!(events.until("stdout").await["data"], "hi\n");
    assert_eq!(events.until("result").await["text/plain"], "2");
    assert_eq!(events.until("end").await["new_kernel"], false);
    server
        .post(&path, json!({"code": "", "context": "a\nb"}))
        .await
        .refused(400, "invalid_request");
    server
        .post(&path, json!({"code": "", "language": "r"}))
        .await
        .refused(409, "kernel_unavailable");
    server.release(&lease).await;

    let draw =
        "display({'image/png': 'aGk=\\n', 'text/plain': 'a plot'}, raw=True); print(n); 1 / 0";
    let answer =
        server.post("/v1/scopes/a/tools/run_code", json!({"code": draw})).await.expect(200);
    assert_eq!(answer["images"], json!([{"mime_type": "image/png", "data": "aGk="}]));
    let text = answer["text"].as_str().unwrap();
    assert!(text.starts_with("2\na plot\n") && text.ends_with("division by zero"), "{text}");
    assert_eq!(answer["is_error"], true);
    server.stop(&rig).await;
}
