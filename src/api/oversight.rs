//! What operators ask for, none of which waits for a lease: processes, turns, commands, usage and reloads.

use std::collections::BTreeMap;

use holdover_actors::Scope;
use holdover_guest::protocol::{ProcessRequest, ProcessRow, Reply, Request};

use crate::api::Holdover;
use crate::model::{CommandRecord, Error, Reloaded, Result, RunningProcess, TurnRecord, Usage};
use crate::settings::Settings;
use crate::support::runtime::within;

impl Holdover {
    /// Every process in the scope's sandbox, up to 1,024. One that is not up in this process has
    /// none, and is not woken.
    pub async fn processes(&self, scope: &Scope) -> Result<Vec<RunningProcess>> {
        self.status(scope).await?;
        let rows = self.with_scope(scope, async |core, scope| {
            let Some(link) = core.ports.link(&scope) else { return Ok(Vec::new()) };
            let ask = async {
                link.open_inbound(Request::Process { request: ProcessRequest::Table })
                    .await?
                    .reply()
                    .await
            };
            match within(core.settings.get().engine_timeout, "listing processes", ask).await? {
                Reply::Table { rows } => Ok(rows),
                _ => Err(Error::unexpected_answer()),
            }
        });
        let process = |ProcessRow {
                           pid,
                           parent,
                           uid,
                           state,
                           elapsed_ms,
                           cpu_ms,
                           memory_bytes,
                           command,
                           name,
                       }| {
            RunningProcess {
                pid,
                parent,
                uid,
                state,
                elapsed_ms,
                cpu_ms,
                memory_bytes,
                command,
                name,
            }
        };
        Ok(rows.await?.into_iter().map(process).collect())
    }

    /// Where the time of the scope's latest 100 turns went, newest first. This process remembers
    /// 10,000 turns in all, and none from before its start.
    pub async fn turns(&self, scope: &Scope) -> Result<Vec<TurnRecord>> {
        self.status(scope).await.map(|_| self.instance.core.turns.of(scope))
    }

    /// At most `limit` entries of the scope's audit trail, newest first, from the one `before` an id.
    /// Only a template with `audit` has any.
    pub async fn commands(
        &self,
        scope: &Scope,
        before: Option<u64>,
        limit: u64,
    ) -> Result<Vec<CommandRecord>> {
        let scope_id = self.scope_id(scope).await?;
        self.with_core(async move |core| {
            core.write_trail().await?;
            core.catalog.commands(&scope_id, before.unwrap_or(u64::MAX), limit).await
        })
        .await
    }

    pub(crate) async fn scope_id(&self, scope: &Scope) -> Result<String> {
        scope.validate()?;
        let found =
            self.with_scope(scope, async |core, scope| core.catalog.scope(&scope).await).await?;
        found.map(|summary| summary.id).ok_or_else(|| Error::ScopeNotFound(scope.to_string()))
    }

    /// What one tenant has. With `None`, each that is in the settings or has a scope, in order of name.
    pub async fn usage(&self, tenant: Option<&str>) -> Result<Vec<Usage>> {
        let (settings, only) = (self.current_settings(), tenant.map(str::to_owned));
        let used =
            self.with_core(async move |core| core.catalog.usage(only.as_deref()).await).await?;
        let mut all =
            BTreeMap::from_iter(used.into_iter().map(|usage| (usage.tenant.clone(), usage)));
        let listed = settings.tenants.keys().map(String::as_str).filter(|_| tenant.is_none());
        for name in listed.chain(tenant) {
            let (max_scopes, max_stored_bytes) = settings
                .tenants
                .get(name)
                .map(|it| (it.max_scopes, it.max_stored_bytes))
                .unwrap_or_default();
            let none = Usage {
                tenant: name.into(),
                scopes: 0,
                stored_bytes: 0,
                sandboxes: 0,
                max_scopes,
                max_stored_bytes,
            };
            let usage = all.entry(name.to_owned()).or_insert(none);
            (usage.max_scopes, usage.max_stored_bytes) = (max_scopes, max_stored_bytes);
        }
        Ok(all.into_values().collect())
    }

    /// Puts new settings in force, with no lease lost. If they are not valid, nothing changes.
    ///
    /// Allowlists, credentials, quotas and bounds apply at once. A lease keeps the rest of its
    /// template, and its scope's next one gets the new.
    pub async fn reload(&self, mut settings: Settings) -> Result<Reloaded> {
        self.check_open()?;
        settings.validate()?;
        let needs_restart = settings.keep_fixed_keys(self.settings());
        settings.validate()?;
        let instance = self.instance.clone();
        self.with_core(async move |core| {
            core.prepare_for(&settings).await?;
            core.settings.replace(settings);
            instance.registry.set_bounds(crate::instance::life::bounds(&core.settings.get()));
            core.pool.is_outdated.notify_one();
            core.parked.notify_one();
            if core.catalog.is_shared()
                && let Err(error) = crate::instance::membership::renew(&core).await
            {
                tracing::warn!(%error, "the other replicas will hear of the new settings only later");
            }
            Ok(Reloaded { needs_restart })
        })
        .await
    }

    /// Whether the scope was saved on another image than its template has now.
    pub async fn is_outdated(&self, scope: &Scope) -> Result<bool> {
        let status = self.status(scope).await?;
        let scope_id = self.scope_id(scope).await?;
        self.with_scope(scope, async move |core, scope| {
            let settings = core.settings.get();
            let (_, template) =
                settings.choose_template(scope.tenant(), status.template.as_deref(), None)?;
            let history = core.catalog.snapshots(&scope_id).await?;
            let head = history.into_iter().find(|snapshot| !snapshot.is_side());
            let Some(saved_on) = head.and_then(|head| head.content.image) else { return Ok(false) };
            Ok(!saved_on
                .is_same_as(&core.engine.template_image(template, &|_| {}).await?.reference))
        })
        .await
    }
}
