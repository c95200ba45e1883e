//! A chat over one WebSocket. Each message is a turn of its own, an actor keeps the transcript, and
//! memory is flushed once the user pauses.
//!
//! ```sh
//! cargo run --example chat
//! websocat ws://127.0.0.1:7878/chat/alice
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, Context, Handler, WrapFuture};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use actix_ws::AggregatedMessage;
use holdover::web::{LazyLease, Sandboxes, close_on_signal};
use holdover::{Command, Hold, Holdover, Scope, Settings};

/// Stands in for a model with tools.
const AGENT: &str = r#"echo "$(cat) is message $(($(cat transcript 2>/dev/null | wc -l) + 1))""#;

/// How long the user must pause before memory is flushed. It must be well under `max_defer`.
const PAUSE: Duration = Duration::from_secs(20);

/// Writes lines in order, each under the hold that came with it.
struct Transcript;

struct Line(Hold, String);

impl Actor for Transcript {
    type Context = Context<Self>;
}

impl actix::Message for Line {
    type Result = ();
}

impl Handler<Line> for Transcript {
    type Result = ();

    fn handle(&mut self, Line(hold, text): Line, context: &mut Context<Self>) {
        let write = async move {
            let written = async {
                hold.append("transcript", format!("{text:?}\n")).await?;
                hold.done().await
            };
            if let Err(error) = written.await {
                tracing::error!(scope = %hold.scope(), %error, "a line is missing from the transcript");
            }
        };
        context.wait(write.into_actor(self));
    }
}

struct Chat {
    sandbox: LazyLease,
    transcript: Addr<Transcript>,
    messages: Arc<AtomicU64>,
}

impl Chat {
    async fn answer(&self, text: String) -> holdover::Result<String> {
        // Counted first, so that the last turn's flush gives way to this one's.
        let (number, messages) = (self.messages.fetch_add(1, SeqCst) + 1, self.messages.clone());
        let lease = self.sandbox.turn().await?;
        let memory = format!("the user last said {text:?}\n");
        let flush = async move |hold: Hold| {
            drop(tokio::time::timeout(PAUSE, hold.wanted()).await);
            // Anybody else who wants the scope, and a shutdown, get the flush at once.
            if messages.load(SeqCst) > number {
                Ok(())
            } else {
                hold.append("MEMORY.md", memory).await
            }
        };
        lease.spawn("memory-flush", flush).await?;
        let answer = lease.exec(Command::shell(AGENT).stdin(text.clone())).await?;
        self.transcript.do_send(Line(lease.hold("transcript").await?, text));
        Ok(answer.stdout_text().trim_end().to_owned())
    }
}

async fn connect(
    sandbox: LazyLease,
    request: HttpRequest,
    body: web::Payload,
) -> actix_web::Result<HttpResponse> {
    let (response, mut session, frames) = actix_ws::handle(&request, body)?;
    let chat = Chat { sandbox, transcript: Transcript.start(), messages: Arc::default() };
    actix_web::rt::spawn(async move {
        let mut messages = frames.aggregate_continuations();
        while let Some(Ok(message)) = messages.recv().await {
            match message {
                AggregatedMessage::Text(text) => {
                    let answer = chat.answer(text.into()).await;
                    session.text(answer.unwrap_or_else(|error| format!("error: {error}"))).await?
                }
                AggregatedMessage::Ping(bytes) => session.pong(&bytes).await?,
                AggregatedMessage::Close(_) => break,
                _ => {}
            }
        }
        session.close(None).await
    });
    Ok(response)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let holdover = Holdover::start(Settings::load()?).await?;
    // A real gateway takes the user from its own authentication, and not from the path.
    let sandboxes = Sandboxes::new(holdover.clone(), |request| {
        Ok(Scope::user(request.match_info().query("user")))
    });
    let app =
        move || App::new().wrap(sandboxes.clone()).route("/chat/{user}", web::get().to(connect));
    let server = HttpServer::new(app)
        .h1_allow_half_closed(false)
        .shutdown_signal(close_on_signal(holdover.clone()))
        // By then everything is saved, and an open socket is no reason to wait.
        .shutdown_timeout(1)
        .bind(&holdover.settings().listen)?;
    tracing::info!(url = format!("http://{}", server.addrs()[0]), "listening");
    server.run().await?;
    holdover.close().await?;
    Ok(())
}
