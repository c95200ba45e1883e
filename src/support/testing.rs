//! The simulation's two hooks: faults at the calls that cross a boundary, and a clock that moves only
//! while no thread has work. Outside a simulation they do nothing.

use std::cell::RefCell;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use tokio::runtime::{Builder, Handle, Runtime};

use super::faults::{Boundary, Hook, apply, delay};
use super::runtime::lock;

thread_local! {
    /// The faults of the process that is starting, for the catalog and the store that it opens.
    pub static STARTING: RefCell<Hook> = const { RefCell::new(None) };
    static CLOCK: RefCell<Option<Arc<Clock>>> = const { RefCell::new(None) };
    /// On a blocking thread: whether it counts as having work.
    static WORKER: RefCell<Option<Arc<Worker>>> = const { RefCell::new(None) };
}

/// Makes a request to the catalog, unless a fault says otherwise. The clock stands still meanwhile.
pub async fn catalog_request<T, E>(
    hook: &Hook,
    request: impl Future<Output = Result<T, E>>,
    failure: impl FnOnce(io::Error) -> E,
) -> Result<T, E> {
    let _busy = CLOCK.with_borrow(Clone::clone).map(Busy::new);
    apply(hook, Boundary::Catalog, request, failure).await
}

pub async fn store_request<T>(
    hook: &Hook,
    request: impl Future<Output = object_store::Result<T>>,
) -> object_store::Result<T> {
    delay(hook, Boundary::Store).await;
    let failure = |error: io::Error| object_store::Error::Generic {
        store: "simulated",
        source: error.into(),
    };
    apply(hook, Boundary::Store, request, failure).await
}

/// Tokio moves a paused clock whenever its own thread is idle, unless one of its blocking tasks
/// runs. So one such task is kept running for as long as any other thread has work.
#[derive(Default)]
struct Clock(Mutex<(usize, Option<mpsc::Sender<()>>)>);

struct Busy(Arc<Clock>);

impl Busy {
    fn new(clock: Arc<Clock>) -> Self {
        lock(&clock.0).0 += 1;
        Self(clock)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let (busy, holder) = &mut *lock(&self.0.0);
        *busy -= 1;
        // The runtime's own thread looks again before it rests.
        if *busy == 0 && CLOCK.with_borrow(Option::is_none) {
            *holder = None;
        }
    }
}

/// A runtime for the current thread, on simulated time.
pub fn runtime() -> Runtime {
    let clock = Arc::new(Clock::default());
    CLOCK.set(Some(clock.clone()));
    let before_rest = move || match &mut *lock(&clock.0) {
        (0, holder) => *holder = None,
        (_, holder @ None) => {
            let (sender, released) = mpsc::channel();
            Handle::current().spawn_blocking(move || released.recv());
            *holder = Some(sender);
        }
        _ => {}
    };
    Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .on_thread_park(before_rest)
        .build()
        .unwrap()
}

/// To be called before the runtime is dropped, which would wait for the task that holds the clock.
pub fn release_clock() {
    CLOCK.take().inspect(|clock| lock(&clock.0).1 = None);
}

struct Worker {
    clock: Arc<Clock>,
    /// Its claim on the clock, and whether it has been woken since it was last polled.
    state: Mutex<(Option<Busy>, bool)>,
}

/// Runs blocking work. In a simulation it gets a thread that lets the clock move while it waits.
pub async fn blocking<T: Send + 'static>(
    handle: Handle,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, tokio::task::JoinError> {
    let Some(clock) = CLOCK.with_borrow(Clone::clone) else {
        return handle.spawn_blocking(work).await;
    };
    let worker =
        Arc::new(Worker { state: Mutex::new((Some(Busy::new(clock.clone())), false)), clock });
    let (send, result) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let _in_runtime = handle.enter();
        WORKER.set(Some(worker.clone()));
        drop(send.send(work()));
        WORKER.take();
        *lock(&worker.state) = (None, true);
    });
    Ok(result.await.expect("blocking work panicked"))
}

/// A wait of blocking work, during which its thread has none.
pub async fn waiting<T>(work: impl Future<Output = T>) -> T {
    struct Wakes(std::sync::Weak<Worker>, Waker);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            if let Some(worker) = self.0.upgrade() {
                let (busy, woken) = &mut *lock(&worker.state);
                if !std::mem::replace(woken, true) {
                    busy.get_or_insert_with(|| Busy::new(worker.clock.clone()));
                }
            }
            self.1.wake_by_ref();
        }
    }

    let Some(worker) = WORKER.with_borrow(Clone::clone) else { return work.await };
    let mut work = pin!(work);
    let poll = |context: &mut Context| {
        lock(&worker.state).1 = false;
        let waker = Arc::new(Wakes(Arc::downgrade(&worker), context.waker().clone())).into();
        let polled = work.as_mut().poll(&mut Context::from_waker(&waker));
        let (busy, woken) = &mut *lock(&worker.state);
        if polled.is_pending() && !*woken {
            *busy = None;
        } else {
            busy.get_or_insert_with(|| Busy::new(worker.clock.clone()));
        }
        polled
    };
    std::future::poll_fn(poll).await
}
