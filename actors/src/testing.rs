//! A driver whose steps end at once, unless a test holds them at a gate.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::machine::{Claimed, Maintained, Saved, Services, Started, Timers};
use crate::{
    Backend, Driver, Ending, Failure, FailureKind, Happening, Notices, Pending, Receipt, Refusal,
    Scope,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TestError {
    Broken,
    Lost,
    Declined,
    Refused(std::mem::Discriminant<Refusal>),
}

impl From<Refusal> for TestError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(std::mem::discriminant(&refusal))
    }
}

impl fmt::Display for TestError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{self:?}")
    }
}

impl Failure for TestError {
    fn failure_kind(&self) -> FailureKind {
        match self {
            Self::Lost => FailureKind::Lost,
            Self::Declined => FailureKind::Declined,
            _ => FailureKind::Other,
        }
    }
}

pub const TIMERS: Timers = Timers {
    max_defer: Duration::from_secs(30),
    lease_ttl: Duration::from_secs(600),
    idle_timeout: Duration::from_secs(300),
    service_timeout: Duration::from_secs(3600),
    service_save_interval: Duration::from_secs(60),
};

/// Steps are named like `save a`.
#[derive(Default)]
pub struct Script {
    pub log: Mutex<Vec<String>>,
    pub gated: watch::Sender<HashSet<String>>,
    pub failing: Mutex<HashSet<String>>,
    pub panicking: Mutex<HashSet<String>>,
    pub notices: Mutex<HashMap<String, Notices>>,
}

pub struct FakeBackend(pub Arc<Script>);

pub struct FakeDriver {
    scope: Scope,
    script: Arc<Script>,
}

impl Backend for FakeBackend {
    type Request = ();
    type Ready = ();
    type Job = ();
    type Error = TestError;

    fn driver(&self, scope: &Scope, notices: Notices) -> Box<dyn Driver<Self>> {
        self.0.notices.lock().unwrap().insert(scope.to_string(), notices);
        Box::new(FakeDriver { scope: scope.clone(), script: self.0.clone() })
    }

    fn tenant_cap(&self, tenant: &str) -> Option<usize> {
        (tenant == "small").then_some(1)
    }

    fn describe((): &()) -> String {
        "a lease".into()
    }

    fn observe(&self, _: &Scope, _: Happening<TestError>) {}
}

impl FakeDriver {
    fn step<T: Send + 'static>(&self, step: &str, value: T) -> Pending<T, FakeBackend> {
        let (name, script) = (format!("{step} {}", self.scope), self.script.clone());
        script.log.lock().unwrap().push(name.clone());
        let panics = script.panicking.lock().unwrap().remove(&name);
        assert!(!panics, "the test asked for a panic");
        async move {
            script.gated.subscribe().wait_for(|gated| !gated.contains(&name)).await.unwrap();
            if script.failing.lock().unwrap().contains(&name) {
                Err(TestError::Broken)
            } else {
                Ok(value)
            }
        }
        .boxed()
    }
}

impl Driver<FakeBackend> for FakeDriver {
    fn claim(&self, _: Instant) -> Pending<Claimed, FakeBackend> {
        self.step(
            "claim",
            Claimed { leftover: false, timers: TIMERS, moves_between_machines: false },
        )
    }

    fn start(&self, (): &(), _: bool) -> Pending<(Started, Option<()>), FakeBackend> {
        self.step("start", (Started::Ready(TIMERS), Some(())))
    }

    fn seal(&self) {}

    fn stop(&self, _: Services) -> Pending<(), FakeBackend> {
        self.step("stop", ())
    }

    fn save(&self) -> Pending<Saved, FakeBackend> {
        self.step(
            "save",
            Saved { receipt: Receipt::default(), serving: false, has_services: false },
        )
    }

    fn discard(&self, _: bool) -> Pending<(), FakeBackend> {
        self.step("discard", ())
    }

    fn remove(&self, _: Ending) -> Pending<(), FakeBackend> {
        self.step("remove", ())
    }

    fn halt(&self) -> Pending<(), FakeBackend> {
        self.step("park", ())
    }

    fn maintain(&self, (): ()) -> Pending<Maintained, FakeBackend> {
        self.step("maintain", Maintained { has_container: true })
    }

    fn disown(&self) -> Pending<(), FakeBackend> {
        self.step("disown", ())
    }
}
