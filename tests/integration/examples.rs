//! The programs in `examples/`, on Docker.

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

fn example(rig: &Rig, name: &str) -> tokio::process::Command {
    let path =
        std::path::Path::new(env!("CARGO_BIN_EXE_holdover")).with_file_name("examples").join(name);
    assert!(path.exists(), "build it first, with `cargo build --examples` or a plain `cargo test`");
    rig.program(path)
}

async fn chat(gateway: &Server, message: &'static str) -> String {
    let request = gateway
        .client
        .post(format!("{}/chat", gateway.url))
        .header("x-user", "alice")
        .body(message);
    Answer::to(request).await.expect(200).as_str().unwrap().to_owned()
}

#[tokio::test]
async fn the_gateways_background_writes_are_there_in_the_very_next_call() {
    let rig = Rig::new("").await;
    let gateway = Server::spawn(example(&rig, "gateway")).await;
    assert_eq!(
        chat(&gateway, "$(first)").await,
        "You said: $(first)\nTranscript lines: 0\nMemory: none\n"
    );
    assert_eq!(
        chat(&gateway, "second").await,
        "You said: second\nTranscript lines: 1\nMemory: the user last said \"$(first)\"\n"
    );
    gateway.stop(&rig).await;
    let transcript =
        rig.cli(&["cat", "agent:assistant/user:alice:/workspace/transcript.jsonl"]).await;
    assert!(
        transcript.lines().count() == 2 && transcript.contains("You said: second"),
        "{transcript}"
    );
    // This one is written by the handler's own task, which ends with its worker.
    let memory = rig.cli(&["cat", "agent:assistant/user:alice:/workspace/MEMORY.md"]).await;
    assert_eq!(memory, "the user last said \"second\"");
}

#[tokio::test]
async fn without_deferral_the_gateways_writes_are_refused_and_not_lost_in_silence() {
    let rig = Rig::new("sandbox.max_defer = 0").await;
    let gateway = Server::spawn(example(&rig, "gateway")).await;
    chat(&gateway, "first").await;
    for hold in ["transcript", "memory-flush"] {
        gateway.until_logged(&format!("hold=\"{hold}\" error=the lease has ended (forced)")).await;
    }
    assert_eq!(
        chat(&gateway, "second").await,
        "You said: second\nTranscript lines: 0\nMemory: none\n"
    );
    gateway.stop(&rig).await;
}

#[tokio::test]
async fn the_chat_saves_each_message_and_flushes_memory_only_when_it_must() {
    let rig = Rig::new("").await;
    let server = Server::spawn(example(&rig, "chat")).await;
    let mut sockets = [server.socket("/chat/alice").await, server.socket("/chat/alice").await];
    for (number, (socket, text)) in (1..).zip([(0, "a"), (0, "b"), (0, "c"), (1, "d"), (1, "e")]) {
        sockets[socket].send(Message::text(text)).await.unwrap();
        let answer = sockets[socket].next().await.unwrap().unwrap();
        assert_eq!(answer, Message::text(format!("{text} is message {number}")));
    }
    let saved = async |file| rig.cli(&["cat", &format!("user:alice:/workspace/{file}")]).await;
    assert_eq!(saved("transcript").await, "\"a\"\n\"b\"\n\"c\"\n\"d\"\n");
    server.stop(&rig).await;
    // One flush made way for the other socket, and one for the shutdown.
    assert_eq!(saved("MEMORY.md").await, "the user last said \"c\"\nthe user last said \"e\"\n");
}

#[tokio::test]
async fn the_evaluation_prints_a_patch_for_each_of_its_rollouts() {
    let rig = Rig::on(DEBIAN, "").await;
    let output = example(&rig, "rollouts").output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let reports =
        Vec::from_iter(str::from_utf8(&output.stdout).unwrap().split("# rollout ").skip(1));
    assert_eq!(reports.len(), 16);
    for (guess, report) in (1..).zip(reports) {
        let verdict = format!(
            "{guess} {}\ndiff --git a/answer.sh",
            if guess == 7 { "passed" } else { "failed" }
        );
        assert!(
            report.starts_with(&verdict) && report.ends_with(&format!("-echo 0\n+echo {guess}\n")),
            "{report}"
        );
        assert_eq!(report.matches("diff --git").count(), 1);
    }
    assert_eq!(rig.stored_scopes().len(), 0);
    rig.assert_nothing_left().await;
}
