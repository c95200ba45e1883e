//! Answers questions about scopes, health and metrics.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use holdover_actors::{Left, Scope, ScopeState, ScopeView};

use crate::api::Holdover;
use crate::model::{Error, Health, Result, ScopeStatus};
use crate::scope::Core;
use crate::store::catalog::ScopeSummary;

fn combine(
    core: &Core,
    scope: Scope,
    view: Option<ScopeView<Error>>,
    stored: Option<ScopeSummary>,
) -> ScopeStatus {
    let (status, waiting, left) =
        view.map(|view| (view.status, view.waiting, view.left)).unwrap_or_default();
    let container = stored.as_ref().and_then(|stored| stored.container.clone());
    let parked = stored.as_ref().and_then(|stored| stored.parked.clone());
    let left_unsaved =
        if let Some(Left::Unsaved(error)) = left { Some(error.to_string()) } else { None };
    let save_error = match status.phase {
        ScopeState::Gone => stored
            .as_ref()
            .and_then(|stored| stored.save_error.clone())
            .or(left_unsaved)
            .filter(|_| container.is_some()),
        _ => status.save_error,
    };
    let state = match status.phase {
        ScopeState::Gone if save_error.is_some() => ScopeState::Unsaved,
        ScopeState::Gone if container.is_some() => ScopeState::Detached,
        ScopeState::Gone if parked.is_some() => ScopeState::Parked,
        state => state,
    };
    ScopeStatus {
        label: core.turns.label_of(&scope),
        scope,
        state,
        container: container.or(parked),
        holds: status.holds,
        waiting,
        save_error,
        snapshot: stored.as_ref().and_then(|stored| stored.head),
        stored_bytes: stored.as_ref().map_or(0, |stored| stored.stored_bytes),
        used_at: stored.as_ref().map(|stored| stored.used_at),
        template: stored.map(|stored| stored.template),
    }
}

impl Holdover {
    /// One scope's status. This answers even while the engine does not.
    pub async fn status(&self, scope: &Scope) -> Result<ScopeStatus> {
        scope.validate()?;
        let view = self.instance.registry.inspect(Some(scope.clone())).await?.pop();
        let wanted = scope.clone();
        let stored = self.with_core(async move |core| core.catalog.scope(&wanted).await).await?;
        match stored {
            // One that the catalog lacks exists only while somebody waits for its first lease.
            None if !view.as_ref().is_some_and(|view| view.is_lease_pending) => {
                Err(Error::ScopeNotFound(scope.to_string()))
            }
            stored => Ok(combine(&self.instance.core, scope.clone(), view, stored)),
        }
    }

    /// At most `limit` of a tenant's scopes, in order of name, from the first one past `after`.
    pub async fn scopes(
        &self,
        tenant: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<ScopeStatus>> {
        let views = self.instance.registry.inspect(None).await?;
        let page = (tenant.to_owned(), after.to_owned());
        let stored = self
            .with_core(async move |core| core.catalog.scopes(&page.0, &page.1, limit).await)
            .await?;
        let mut all: BTreeMap<Scope, _> =
            stored.into_iter().map(|stored| (stored.scope.clone(), (None, Some(stored)))).collect();
        for view in views
            .into_iter()
            .filter(|view| view.scope.tenant() == tenant && view.scope.name() > after)
        {
            if all.contains_key(&view.scope) || view.is_lease_pending {
                let scope = view.scope.clone();
                all.entry(scope).or_default().0 = Some(view);
            }
        }
        let page = all.into_iter().take(limit);
        Ok(page
            .map(|(scope, (view, stored))| combine(&self.instance.core, scope, view, stored))
            .collect())
    }

    /// Tries the engine, the store and the catalog, for at most `patience` each.
    pub async fn health(&self, patience: std::time::Duration) -> Health {
        use crate::support::runtime::within;
        let engine = self.with_core(async move |core| {
            within(patience, "checking on Docker", core.engine.ping()).await?;
            let mut info = core.engine.info().await?;
            info.enforces_limits &= !core.lacks_limits.load(SeqCst);
            Ok(info)
        });
        // To its end, so that the probe's file is always taken away again.
        let store = self.with_core(async move |core| {
            within(
                patience,
                "checking on the store",
                core.io.clone().run_to_end(async move { core.store.probe().await }),
            )
            .await
        });
        let catalog = self.with_core(async move |core| {
            within(patience, "checking on the catalog", core.catalog.check()).await
        });
        let (engine, store, catalog) = tokio::join!(engine, store, catalog);
        Health { engine, store, catalog }
    }

    /// In a cluster: for each replica whose templates differ from this one's, a sentence that
    /// names the keys.
    pub async fn disagreements(&self) -> Result<Vec<String>> {
        self.with_core(async |core| {
            let peers = crate::scope::peers::Peers::read(&core).await?;
            Ok(peers.disagreements(&core.settings.get()).into_iter().collect())
        })
        .await
    }

    /// The metrics, in the OpenMetrics text format that Prometheus reads.
    pub async fn metrics(&self) -> Result<String> {
        self.instance.registry.flush().await?;
        self.instance.core.metrics.encode()
    }

    /// Adds the same metrics to a registry of your own, where they stay up to date. For several
    /// instances, give each a sub-registry with a label.
    pub fn register_metrics(&self, registry: &mut prometheus_client::registry::Registry) {
        self.instance.core.metrics.register(registry);
    }
}
