//! One timer for the earliest of an actor's deadlines.

use actix::{Actor, AsyncContext, Context, SpawnHandle};
use tokio::time::Instant;

/// The actor stores its deadlines, and the alarm only makes it check them. So an alarm that rings
/// early, twice, or after it was cancelled does no harm.
#[derive(Default)]
pub struct Alarm(Option<(Instant, SpawnHandle)>);

impl Alarm {
    /// Makes sure that `ring` is called no later than `at`.
    pub fn ring_by<A: Actor<Context = Context<A>>>(
        &mut self,
        at: Option<Instant>,
        context: &mut Context<A>,
        ring: fn(&mut A, &mut Context<A>),
    ) {
        let Some(at) = at.filter(|at| self.0.is_none_or(|(armed, _)| *at < armed)) else { return };
        if let Some((_, old)) = self.0.take() {
            context.cancel_future(old);
        }
        self.0 = Some((at, context.run_later(at.saturating_duration_since(Instant::now()), ring)));
    }

    /// Call this first when it rings, so that it can be set again.
    pub fn rang(&mut self) {
        self.0.take_if(|(at, _)| *at <= Instant::now());
    }
}
