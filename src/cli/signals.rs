//! The signals that ask a command to end.

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Failure, Outcome};

pub const SIGPIPE: i32 = 13;

pub struct Signals(Vec<(i32, Signal)>);

fn listen(kind: SignalKind) -> Outcome<(i32, Signal)> {
    let stream = signal(kind).map_err(|error| failure!("cannot handle signals: {error}"))?;
    Ok((kind.as_raw_value(), stream))
}

impl Signals {
    /// From here on they no longer end the process, so that it can save first.
    pub fn listen() -> Outcome<Self> {
        let (Self(mut all), hangups) = Self::listen_with_hangups_apart()?;
        all.push((SignalKind::hangup().as_raw_value(), hangups));
        Ok(Self(all))
    }

    pub fn listen_with_hangups_apart() -> Outcome<(Self, Signal)> {
        let ending = vec![listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?];
        Ok((Self(ending), listen(SignalKind::hangup())?.1))
    }

    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            let received = self.0.iter_mut().find_map(|(number, stream)| {
                stream.poll_recv(context).is_ready().then_some(*number)
            });
            received.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }

    /// Drops `work` if a signal comes first.
    pub async fn interrupt<T>(&mut self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        tokio::select! {
            outcome = work => outcome,
            signal = self.next() => Err(Failure::Interrupted(signal)),
        }
    }

    /// Finishes `work` despite one signal. The second ends the process, which loses nothing: what
    /// is not saved stays in its container for the next start.
    pub async fn insist<T>(&mut self, work: impl Future<Output = T>) -> T {
        let second_signal = async {
            self.next().await;
            super::say("saving; interrupt again to leave that to the next start");
            self.next().await
        };
        tokio::select! {
            value = work => value,
            signal = second_signal => std::process::exit(128 + signal),
        }
    }
}
