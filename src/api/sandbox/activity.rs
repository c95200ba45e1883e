//! Records a command or a cell, in the audit trail and in its turn's trace.

use std::sync::Arc;
use std::time::SystemTime;

use super::{Leased, Sandbox};
use crate::model::{CommandRecord, ExitStatus, Result};
use crate::support::trace::Span;

const MAX_TEXT: usize = 4096;

/// One that is dropped without an end was cancelled.
pub(crate) struct Activity {
    lease: Arc<Leased>,
    record: Option<CommandRecord>,
    span: Span,
}

impl Sandbox {
    /// `describe` gives the text and the user. It fails if the trail is far behind and cannot be
    /// written, since nothing may run unrecorded.
    pub(crate) async fn record(
        &self,
        kind: &'static str,
        describe: impl FnOnce() -> (String, Option<String>),
    ) -> Result<Activity> {
        let (lease, trail) = (self.lease.clone(), &self.lease.holdover.instance.core.trail);
        let mut record = None;
        if let Some(scope_id) = lease.scope_id.as_ref().filter(|_| lease.terms.audit) {
            if trail.is_full() {
                lease.holdover.with_core(async |core| core.write_trail().await).await?;
            }
            let (text, user) = describe();
            let cut = |text: String| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
            let entry = CommandRecord {
                id: trail.next_id(),
                at: SystemTime::now(),
                label: lease.log.label.clone(),
                kind: kind.into(),
                command: cut(text),
                user: user.map(cut),
                duration_ms: None,
                exit_code: None,
                result: None,
            };
            trail.put(scope_id, record.insert(entry).clone());
        }
        Ok(Activity { span: lease.log.span(kind), lease, record })
    }
}

impl Activity {
    /// Only the first end counts.
    pub fn end(&mut self, result: impl ToString, exit_code: Option<i32>) {
        let (span, now) = (std::mem::take(&mut self.span), SystemTime::now());
        let result = format!("{:.200}", result.to_string());
        span.set("holdover.result", &result);
        span.end(now);
        if let Some((record, scope_id)) = self.record.take().zip(self.lease.scope_id.as_ref()) {
            let duration_ms =
                now.duration_since(record.at).ok().map(|time| time.as_millis() as u64);
            let record = CommandRecord { duration_ms, exit_code, result: Some(result), ..record };
            self.lease.holdover.instance.core.trail.put(scope_id, record);
        }
    }

    pub fn exited(&mut self, status: ExitStatus) {
        self.end(status, status.code);
    }

    pub fn failed(&mut self, error: &crate::model::Error) {
        self.span.fail(error.code());
        self.end(format_args!("failed: {}", error.code()), None);
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.end("was cancelled", None);
    }
}
