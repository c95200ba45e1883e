//! A small gateway. It streams an agent's answer out of the user's sandbox, and then mirrors the
//! transcript and flushes memory in the background, after the response has ended.
//!
//! ```sh
//! cargo run --example gateway
//! curl -N -H 'X-User: alice' -d 'hello' http://127.0.0.1:7878/chat
//! ```
//!
//! `cargo test --example gateway` runs its tests, which need no Docker.

use std::time::Duration;

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, error, web};
use futures_util::TryStreamExt;
use holdover::web::{LazyLease, Sandboxes, close_on_signal};
use holdover::{CallIds, Command, ExecEvent, Hold, Holdover, Isolation, Scope, Settings};
use tokio::sync::oneshot;

/// Stands in for a model with tools. The message reaches it as input, never as shell text.
const AGENT: &str = r#"
echo "You said: $(cat)"
echo "Transcript lines: $(cat transcript.jsonl 2>/dev/null | wc -l)"
echo "Memory: $(cat MEMORY.md 2>/dev/null || echo none)"
"#;

/// A real gateway takes the user from its own authentication, and not from a header.
fn scope_of(request: &HttpRequest) -> actix_web::Result<Scope> {
    let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let call = CallIds { agent: "assistant", user: header("x-user"), session: header("x-session") };
    Isolation::User.resolve(call).map_err(error::ErrorBadRequest)
}

async fn chat(lease: LazyLease, message: String) -> Result<HttpResponse, holdover::Error> {
    let lease = lease.get().await?;
    // Both holds are taken now, so the next call waits for them however soon it comes.
    let (mut recorder, answer) = Recorder::new();
    let said = message.clone();
    lease.spawn("transcript", async move |hold| mirror(hold, said, answer).await).await?;
    // A task of your own works too. It runs on this worker, which `close_on_signal` keeps alive.
    let (hold, said) = (lease.hold("memory-flush").await?, message.clone());
    let (answering, answered) = oneshot::channel::<()>();
    actix_web::rt::spawn(async move {
        drop(answered.await);
        if let Err(error) = remember(&hold, said).await {
            tracing::error!(hold = hold.label(), %error, "the memory was not flushed");
        }
    });

    let agent = lease.stream(Command::shell(AGENT).stdin(message)).await?;
    let body = agent.try_filter_map(move |event| {
        let _until_the_response_ends = &answering;
        let text = if let ExecEvent::Stdout(text) = event { Some(text) } else { None };
        text.iter().for_each(|text| recorder.record(text));
        std::future::ready(Ok(text))
    });
    // The lease is released when this body ends, or when the client goes.
    Ok(HttpResponse::Ok().content_type("text/plain; charset=utf-8").streaming(body))
}

async fn mirror(
    hold: Hold,
    message: String,
    answer: oneshot::Receiver<Vec<u8>>,
) -> holdover::Result<()> {
    let answer = answer.await.unwrap_or_default();
    slow_service().await;
    let line = serde_json::json!({ "user": message, "agent": String::from_utf8_lossy(&answer) });
    hold.append("transcript.jsonl", format!("{line}\n")).await
}

async fn remember(hold: &Hold, message: String) -> holdover::Result<()> {
    slow_service().await;
    hold.write("MEMORY.md", format!("the user last said {message:?}")).await?;
    hold.done().await
}

/// Stands in for a call to a model that summarises or redacts.
async fn slow_service() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}

/// Gathers the answer, and hands over what there is of it when the response ends.
struct Recorder {
    text: Vec<u8>,
    done: Option<oneshot::Sender<Vec<u8>>>,
}

impl Recorder {
    fn new() -> (Self, oneshot::Receiver<Vec<u8>>) {
        let (done, answer) = oneshot::channel();
        (Self { text: Vec::new(), done: Some(done) }, answer)
    }

    fn record(&mut self, text: &[u8]) {
        self.text.extend_from_slice(text);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.done.take().map(|done| done.send(std::mem::take(&mut self.text)));
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A background write that is refused is logged as an error.
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let holdover = Holdover::start(Settings::load()?).await?;
    let sandboxes = Sandboxes::new(holdover.clone(), scope_of);
    let server = HttpServer::new(move || {
        App::new().wrap(sandboxes.clone()).route("/chat", web::post().to(chat))
    })
    .h1_allow_half_closed(false)
    .shutdown_signal(close_on_signal(holdover.clone()))
    .bind(&holdover.settings().listen)?;
    tracing::info!(url = format!("http://{}", server.addrs()[0]), "listening");
    server.run().await?;
    holdover.close().await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use actix_web::dev::ServiceResponse;
    use actix_web::test::{TestRequest, call_service, init_service, read_body, try_read_body};
    use futures_util::StreamExt;
    use holdover::testing::Fake;
    use holdover::{EventKind, Events, Receipt};

    use super::*;

    /// Runs a case as a worker would, on a fake whose agent repeats what it is told.
    fn on_a_fake(case: impl AsyncFnOnce(&Holdover, &Fake, &Scope)) {
        actix_web::rt::System::new().block_on(async {
            let holdover = Holdover::fake().await.unwrap();
            let fake = Fake::of(&holdover).unwrap();
            fake.script(AGENT, async |run| {
                run.stdout(run.stdin().await);
                run.stdout(run.read("MEMORY.md").unwrap_or_default());
                0
            });
            case(&holdover, &fake, &Scope::new("agent:assistant/user:alice")).await;
        });
    }

    async fn say(holdover: &Holdover, message: &'static str) -> ServiceResponse {
        let sandboxes = Sandboxes::new(holdover.clone(), scope_of);
        let app = init_service(App::new().wrap(sandboxes).route("/", web::post().to(chat))).await;
        let request = TestRequest::post().insert_header(("x-user", "alice")).set_payload(message);
        call_service(&app, request.to_request()).await.map_into_boxed_body()
    }

    async fn next_receipt(events: &mut Events) -> Receipt {
        loop {
            if let EventKind::Saved(receipt) = events.next().await.unwrap().unwrap().kind {
                return receipt;
            }
        }
    }

    #[test]
    fn the_next_call_sees_what_was_written_after_the_answer() {
        on_a_fake(async |holdover, fake, alice| {
            assert_eq!(read_body(say(holdover, "one").await).await, "one");
            assert_eq!(
                read_body(say(holdover, "two, ").await).await,
                "two, the user last said \"one\""
            );
            let transcript = &fake.saved_files(alice).await.unwrap()["transcript.jsonl"];
            let line: serde_json::Value = serde_json::from_slice(transcript).unwrap();
            assert_eq!(line, serde_json::json!({ "user": "one", "agent": "one" }));
        });
    }

    #[test]
    fn a_lost_sandbox_breaks_the_answer_off_and_the_next_call_works() {
        on_a_fake(async |holdover, fake, alice| {
            fake.script(AGENT, |_| std::future::pending());
            let response = say(holdover, "one").await;
            fake.lose_sandbox(alice).await.unwrap();
            assert!(try_read_body(response).await.is_err());
            fake.reply(AGENT, "back");
            assert_eq!(read_body(say(holdover, "two").await).await, "back");
        });
    }

    #[test]
    fn a_failed_save_loses_nothing() {
        on_a_fake(async |holdover, fake, alice| {
            fake.fail_saves(alice);
            read_body(say(holdover, "one").await).await;
            assert_eq!(read_body(say(holdover, "").await).await, "the user last said \"one\"");
            assert!(fake.saved_files(alice).await.unwrap().is_empty());
        });
    }

    #[test]
    fn a_forced_release_names_the_write_that_it_cut_off() {
        on_a_fake(async |holdover, fake, alice| {
            let (mut events, _unread) = (holdover.events(), say(holdover, "one").await);
            fake.force_release(alice).await.unwrap();
            let abandoned = next_receipt(&mut events).await.abandoned_holds;
            assert!(abandoned.contains(&"transcript".into()), "{abandoned:?}");
        });
    }
}
