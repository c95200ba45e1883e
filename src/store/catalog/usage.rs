//! What each tenant has, and the quotas on that.

use super::Catalog;
use super::database::{On, Row, Transaction, sql};
use crate::model::{Error, Result, Usage};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Quota {
    pub scopes: Option<u64>,
    pub stored_bytes: Option<u64>,
}

/// What is left of a deleted scope for its forks counts in bytes, and not as a scope.
macro_rules! totals {
    ($filter:literal) => {
        concat!(
            "SELECT tenant, COUNT(CASE WHEN name >= ' ' THEN 1 END) AS scopes,
                CAST(COALESCE(SUM((SELECT SUM(bytes) FROM packs WHERE scope_id = s.id)), 0) AS BIGINT) AS bytes,
                COUNT((SELECT 1 FROM containers WHERE scope_id = s.id AND state = 'in_use')) AS sandboxes
            FROM scopes s ",
            $filter,
            " GROUP BY tenant ORDER BY tenant"
        )
    };
}

fn usage(row: &Row) -> Result<Usage> {
    let (scopes, stored_bytes) = (row.count("scopes")?, row.count("bytes")?);
    let (tenant, sandboxes) = (row.text("tenant")?, row.count("sandboxes")?);
    Ok(Usage { tenant, scopes, stored_bytes, sandboxes, max_scopes: None, max_stored_bytes: None })
}

async fn of_tenant(on: impl Into<On<'_>>, tenant: &str) -> Result<Vec<Usage>> {
    sql!(totals!("WHERE tenant = $1"), tenant).all(on, usage).await
}

impl Catalog {
    /// Of one tenant, or of each that has a scope.
    pub async fn usage(&self, tenant: Option<&str>) -> Result<Vec<Usage>> {
        match tenant {
            Some(tenant) => of_tenant(&self.readers, tenant).await,
            None => sql!(totals!("")).all(&self.readers, usage).await,
        }
    }

    /// Begins the transaction in which a tenant gets a scope, if it has room for one.
    pub(super) async fn begin_within(&self, tenant: &str, quota: Quota) -> Result<Transaction> {
        let mut transaction = self.writer.begin().await?;
        if self.is_shared() {
            sql!("SELECT pg_advisory_xact_lock(1, hashtext($1))", tenant)
                .run(&mut transaction)
                .await?;
        }
        let used = of_tenant(&mut transaction, tenant).await?.pop();
        let (scopes, bytes) = used.map_or((0, 0), |used| (used.scopes, used.stored_bytes));
        for (key, used, limit) in
            [("max_scopes", scopes, quota.scopes), ("max_stored_bytes", bytes, quota.stored_bytes)]
        {
            if let Some(limit) = limit.filter(|limit| used >= *limit) {
                return Err(Error::QuotaExceeded { key, limit });
            }
        }
        Ok(transaction)
    }
}
