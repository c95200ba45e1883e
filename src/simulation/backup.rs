//! Takes a catalog back in time, under the connections that it has.

use crate::store::catalog::Catalog;

/// In an order in which they can be filled.
const TABLES: [&str; 9] = [
    "scopes",
    "forks",
    "snapshots",
    "snapshot_names",
    "packs",
    "pins",
    "containers",
    "services",
    "deleted_scopes",
];

/// A copy of the catalog's tables, which it keeps itself under this prefix.
pub struct Backup(pub &'static str);

impl Backup {
    pub async fn take(&self, catalog: &Catalog) {
        let copy = TABLES.map(|table| {
            let (copy, rows) = (format!("{}_{table}", self.0), format!("SELECT * FROM {table}"));
            format!("CREATE TABLE IF NOT EXISTS {copy} AS {rows}; DELETE FROM {copy}; INSERT INTO {copy} {rows};")
        });
        catalog.run_script(copy.concat()).await.unwrap();
    }

    pub async fn restore(&self, catalog: &Catalog) {
        let empty = TABLES.iter().rev().map(|table| format!("DELETE FROM {table};"));
        let fill = |table| format!("INSERT INTO {table} SELECT * FROM {}_{table};", self.0);
        catalog.run_script(empty.chain(TABLES.map(fill)).collect()).await.unwrap();
    }
}
