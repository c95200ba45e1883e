//! PostgreSQL and S3 beside the local defaults, and what a scope costs the database.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use holdover::Holdover;

use crate::latency::{one_line_turn, settle};
use crate::support::*;
use crate::{median, report, report_within, time, typical, workspace};

/// A warm turn on M, and a turn in a new container with nothing cached.
async fn turns(settings: &str, tar: &[u8]) -> (Duration, Duration, Rig, Holdover) {
    let rig = Rig::on(DEBIAN, settings).await;
    let mut holdover = rig.start().await;
    holdover.import(&scope("m"), None, once(tar.to_vec())).await.unwrap();
    let mut cold = Vec::new();
    for _ in 0..3 {
        holdover.close().await.unwrap();
        drop(std::fs::remove_dir_all(rig.path("data/cache")));
        holdover = rig.start().await;
        settle();
        cold.push(time(one_line_turn(&holdover)).await);
    }
    settle();
    (typical(100, async || one_line_turn(&holdover).await).await, median(cold), rig, holdover)
}

pub async fn cluster() {
    let [catalog, store] = ["TEST_CATALOG_URL", "TEST_STORE_URL"]
        .map(|name| std::env::var(name).expect("run this through scripts/test-cluster"));
    let mut tar = Vec::new();
    workspace::write_tar(&mut tar, 1);
    let (local_warm, local_cold, rig, holdover) = turns("", &tar).await;
    rig.close(holdover).await;
    let (warm, cold, rig, holdover) =
        turns(&format!("catalog_url = '{catalog}'\nstore_url = '{store}'"), &tar).await;
    report_within(
        "warm turn on M, on PostgreSQL and S3",
        warm,
        ("the local defaults", local_warm),
        2.0,
    );
    report(
        "turn on M in a new container, with nothing cached",
        cold,
        ("the local defaults", local_cold),
    );

    let database = sqlx::PgPool::connect(&catalog).await.unwrap();
    let number =
        async |query| sqlx::query_scalar::<_, i64>(query).fetch_one(&database).await.unwrap();
    let logged = "SELECT CAST(pg_current_wal_insert_lsn() - '0/0' AS BIGINT)";
    let size = "SELECT CAST(SUM(pg_total_relation_size(relid)) AS BIGINT) FROM pg_stat_user_tables";
    const SCOPES: i64 = 50;
    const TURNS: i64 = 20;
    let names: Vec<String> = (0..SCOPES).map(|number| format!("user:{number:08}")).collect();
    let round = async || {
        stream::iter(&names)
            .for_each_concurrent(8, async |name| {
                drop(turn(&holdover, name, "echo line >> log").await)
            })
            .await
    };
    let size_before = number(size).await;
    round().await;
    let logged_before = number(logged).await;
    let took = time(async {
        for _ in 1..TURNS {
            round().await;
        }
    })
    .await;
    let count = SCOPES * (TURNS - 1);
    println!(
        "| small turns a second, on {SCOPES} scopes, 8 at a time | {:.0} | | | | |",
        count as f64 / took.as_secs_f64()
    );
    println!(
        "| database log for each | {} B | | | | |",
        (number(logged).await - logged_before) / count
    );
    println!(
        "| database size for a scope with {TURNS} snapshots | {} B | | | | |",
        (number(size).await - size_before) / SCOPES
    );
    rig.close(holdover).await;
}
