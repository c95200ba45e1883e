//! A database and a prefix of the bucket for each test.

use crate::support::{BUSYBOX, Rig, Wire};

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run this through scripts/test-cluster, which starts PostgreSQL and S3"))
}

pub struct Cluster {
    pub catalog_url: String,
    pub store_url: String,
}

impl Cluster {
    pub async fn new() -> Self {
        let (url, name) = (variable("TEST_CATALOG_URL"), format!("t{}", fastrand::u64(..)));
        let server = sqlx::PgPool::connect(&url).await.unwrap();
        sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}")))
            .execute(&server)
            .await
            .unwrap();
        Self {
            catalog_url: format!("{}/{name}", url.rsplit_once('/').unwrap().0),
            store_url: format!("{}/{name}", variable("TEST_STORE_URL")),
        }
    }

    pub fn settings(&self, extra: &str) -> String {
        format!("catalog_url = '{}'\nstore_url = '{}'\n{extra}", self.catalog_url, self.store_url)
    }

    /// A machine of its own, as far as Holdover can tell.
    pub async fn replica(&self, extra: &str) -> Rig {
        Rig::on(BUSYBOX, &self.settings(extra)).await
    }

    pub async fn replica_on_a_wire(&self, extra: &str) -> (Rig, Wire) {
        let address = self.catalog_url.split(['@', '/']).nth(3).unwrap();
        let wire = Wire::to(address).await;
        (Rig::on(BUSYBOX, &self.settings(extra).replace(address, &wire.address)).await, wire)
    }
}

impl Wire {
    pub async fn to_s3() -> Self {
        Self::to(variable("AWS_ENDPOINT_URL").trim_start_matches("http://")).await
    }
}
