//! Asks for a lease.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use holdover_actors::Scope;
use tracing::Instrument;

use crate::api::sandbox::{Leased, checked_name};
use crate::api::{Holdover, Lease, Sandbox};
use crate::model::{Error, Result, allowlist, check_variables};
use crate::scope::{Request, TurnLog};
use crate::settings::{Credential, LONGEST};
use crate::support::runtime::random_id;

const MAX_CREDENTIALS: usize = 64;

impl Holdover {
    /// Takes the scope's sandbox, once every earlier caller's lease has been saved.
    ///
    /// Await the result, or set options on it first. Dropping it leaves the queue.
    pub fn acquire(&self, scope: Scope) -> Acquire {
        Acquire {
            holdover: self.clone(),
            scope,
            request: Request::default(),
            wait: self.current_settings().acquire_timeout,
            env: Vec::new(),
            allow: None,
            container: None,
            credentials: Vec::new(),
            traceparent: None,
            autosave: false,
        }
    }

    /// Takes a lease on a running container that you manage, by its name or id.
    ///
    /// Commands, files, terminals and holds work as they do in a sandbox, as the container's own
    /// user and from its working directory. Holdover never stops, saves or removes the container.
    /// The release ends the processes that the lease started and no others, and its receipt names
    /// snapshot 0.
    pub fn acquire_container(&self, container: impl Into<String>) -> Acquire {
        Acquire { container: Some(container.into()), ..self.acquire(Scope::new("container")) }
    }
}

/// A request for a lease. Await it.
#[derive(Clone)]
#[must_use = "it does nothing until it is awaited"]
pub struct Acquire {
    holdover: Holdover,
    scope: Scope,
    request: Request,
    wait: Duration,
    env: Vec<(String, String)>,
    allow: Option<Vec<String>>,
    container: Option<String>,
    credentials: Vec<Credential>,
    traceparent: Option<String>,
    autosave: bool,
}

impl Acquire {
    /// The template of a new scope. A scope that has another is refused.
    pub fn template(mut self, name: impl Into<String>) -> Self {
        self.request.template = Some(name.into());
        self
    }

    /// How long to wait for the scope's turn, instead of `acquire_timeout`. Starting the sandbox
    /// does not count.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// How long the lease may go unused, instead of `lease_ttl`.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.request.ttl = Some(ttl.min(LONGEST));
        self
    }

    /// Sets a variable for this lease's commands. Holdover never stores or logs it, and gives it
    /// to no service and no later lease.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Names the lease in its log lines, and to callers who time out waiting for it.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.request.label = Some(label.into());
        self
    }

    /// How long its holds may outlast its release, if that is less than the template's `max_defer`.
    pub fn max_defer(mut self, max_defer: Duration) -> Self {
        self.request.max_defer = Some(max_defer);
        self
    }

    /// Lets the sandbox reach only what both these entries and the template's `allow` name, until
    /// the lease and its holds are over. That binds its services too, and their open connections.
    ///
    /// The entries are written as [`Allowed`](crate::Allowed) says. With none, nothing can be
    /// reached. A sandbox whose network is `open` cannot be narrowed, and is refused.
    pub fn allow(mut self, entries: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let entries = entries.into_iter().map(|entry| entry.as_ref().to_owned());
        self.allow.get_or_insert_default().extend(entries);
        self
    }

    /// Has the proxy add a header to the sandbox's requests for one origin, until the lease and its
    /// holds are over. The sandbox never sees it, and Holdover never stores or logs it.
    ///
    /// The template's `network` must be `allowlist`, and this adds nothing to its `allow`.
    pub fn credential(mut self, credential: Credential) -> Self {
        self.credentials.push(credential);
        self
    }

    /// Puts the turn's trace under the caller's, given as a W3C `traceparent`.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self { traceparent: Some(traceparent.into()), ..self }
    }

    /// Saves the lease's files within seconds of each change, for a lease that lasts. Each such save
    /// replaces the one before, and they freeze its processes for 5% of the time at most.
    pub fn autosave(self) -> Self {
        Self { autosave: true, ..self }
    }

    async fn lease(self) -> Result<Lease> {
        let Self {
            holdover,
            mut scope,
            mut request,
            wait,
            env,
            allow,
            container,
            credentials,
            traceparent,
            autosave,
        } = self;
        scope.validate()?;
        holdover.check_open()?;
        check_variables(&env)?;
        if autosave && container.is_some() {
            return Err(Error::InvalidRequest("a container of your own is never saved".into()));
        }
        request.label =
            request.label.map(|label| checked_name("a lease's label", label)).transpose()?;
        request.allow = allow.as_deref().map(allowlist::parse_narrowing).transpose()?;
        let refuse = |why| Error::InvalidRequest(format!("a credential {why}"));
        if credentials.len() > MAX_CREDENTIALS || !credentials.is_empty() && container.is_some() {
            return Err(refuse(format!(
                "is for a scope's lease, which takes at most {MAX_CREDENTIALS}"
            )));
        }
        request.credentials =
            credentials.iter().map(Credential::check).collect::<Result<_, _>>().map_err(refuse)?;
        if request.template.is_some() {
            holdover.current_settings().choose_template(
                scope.tenant(),
                None,
                request.template.as_deref(),
            )?;
        }
        let mut queue = scope.clone();
        if let Some(name) = container {
            if request.template.is_some() {
                return Err(Error::InvalidRequest(
                    "a container of your own takes no template".into(),
                ));
            } else if request.allow.is_some() {
                return Err(Error::CannotNarrow("a container of your own"));
            }
            let borrowed = holdover
                .with_core(async move |core| core.engine.find_borrowed(&name).await)
                .await?;
            queue = crate::scope::queue_of(&borrowed.name);
            (scope, request.borrowed) = (Scope::new(queue.name()), Some(borrowed));
        }
        let (id, is_borrowed) = (random_id(), request.borrowed.is_some());
        request.id.clone_from(&id);
        // At this level, so that no filter leaves a line without it.
        let span = tracing::error_span!("lease", %scope, tenant = scope.tenant(), lease = id, label = request.label);
        let trace = holdover.instance.core.tracer.root("turn", traceparent.as_deref());
        let log =
            request.log.insert(TurnLog::new(scope.clone(), request.label.clone(), trace)).clone();
        let acquire =
            holdover.instance.registry.acquire(queue, request, wait).instrument(span.clone());
        let (guard, ready) =
            acquire.await.inspect_err(|error| log.end(None, Some(error.code())))?;
        let lease = Leased {
            holdover,
            id,
            scope,
            template: ready.template_name,
            terms: ready.template,
            is_borrowed,
            pausing: Default::default(),
            link: guard.link.clone(),
            tenure: ready.tenure,
            span,
            contexts: Default::default(),
            log,
            scope_id: ready.scope_id,
        };
        let sandbox = Sandbox {
            lease: Arc::new(lease),
            client: ready.client,
            via: None,
            child: None,
            env: env.into(),
        };
        if autosave {
            sandbox
                .lease
                .holdover
                .io()
                .detach_alone(sandbox.clone().keep_saved().instrument(sandbox.lease.span.clone()));
        }
        Ok(Lease {
            sandbox,
            guard,
            start: ready.start,
            snapshot: ready.snapshot,
            took_over: ready.took_over,
        })
    }
}

impl IntoFuture for Acquire {
    type Output = Result<Lease>;
    type IntoFuture = BoxFuture<'static, Result<Lease>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.lease())
    }
}
