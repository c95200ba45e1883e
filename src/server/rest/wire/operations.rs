use super::{Failure, answer, request};

request! {
    pub struct GcRequest {
        /// List what would be removed, and change nothing.
        pub dry_run: Option<bool>,
    }

    pub struct VerifyRequest {
        /// One of the caller's scopes. Without it, every tenant's, which only the operator may ask.
        pub scope: Option<String>,
    }
}

answer! {
    /// Each part is `ok`, or the code of its error.
    pub struct Health {
        /// `ok`, `failing` or `closing`.
        pub status: String,
        pub engine: String,
        pub store: String,
        pub catalog: String,
    }

    pub struct Diagnosis {
        pub version: String,
        pub checks: Vec<Check>,
    }

    pub struct Check {
        pub name: String,
        pub ok: bool,
        pub detail: String,
    }

    pub struct Owner {
        pub tenant: Option<String>,
        pub scope: Option<String>,
    }

    pub struct GcReport {
        pub removed: Vec<Garbage>,
        /// What is left for the next time.
        pub skipped: Vec<Skipped>,
    }

    pub struct Garbage {
        /// `snapshot`, `pack`, `stray_file`, `scope`, `container`, `volume` or `image_tag`.
        pub kind: String,
        #[serde(flatten)]
        pub owner: Owner,
        pub name: String,
        pub bytes: u64,
    }

    pub struct Skipped {
        #[serde(flatten)]
        pub owner: Owner,
        #[serde(flatten)]
        pub failure: Failure,
    }

    pub struct VerifyReport {
        pub scopes: u64,
        pub snapshots: u64,
        pub damaged: Vec<Damage>,
        /// Scopes that were saved afresh from their container.
        pub repaired: Vec<Owner>,
        pub skipped: Vec<Skipped>,
    }

    pub struct Damage {
        #[serde(flatten)]
        pub owner: Owner,
        pub snapshot: u64,
        pub problem: String,
    }
}

impl From<Option<holdover_actors::Scope>> for Owner {
    fn from(scope: Option<holdover_actors::Scope>) -> Self {
        Self {
            tenant: scope.as_ref().map(|scope| scope.tenant().to_owned()),
            scope: scope.map(|scope| scope.to_string()),
        }
    }
}

fn skipped(all: Vec<crate::model::Skipped>) -> Vec<Skipped> {
    all.into_iter()
        .map(|skipped| Skipped { owner: skipped.scope.into(), failure: skipped.error.into() })
        .collect()
}

impl From<crate::model::GcReport> for GcReport {
    fn from(report: crate::model::GcReport) -> Self {
        let garbage = |crate::model::Garbage { kind, scope, name, bytes }| Garbage {
            kind: kind.as_str().into(),
            owner: scope.into(),
            name,
            bytes,
        };
        Self {
            removed: report.removed.into_iter().map(garbage).collect(),
            skipped: skipped(report.skipped),
        }
    }
}

impl From<crate::model::VerifyReport> for VerifyReport {
    fn from(report: crate::model::VerifyReport) -> Self {
        let damage = |crate::model::Damage { scope, snapshot, problem }| Damage {
            owner: Some(scope).into(),
            snapshot,
            problem,
        };
        Self {
            scopes: report.scopes,
            snapshots: report.snapshots,
            damaged: report.damaged.into_iter().map(damage).collect(),
            repaired: report.repaired.into_iter().map(|scope| Some(scope).into()).collect(),
            skipped: skipped(report.skipped),
        }
    }
}
