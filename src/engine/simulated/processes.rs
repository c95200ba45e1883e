//! Commands and background processes. A service that fails is started again by the next acquire.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures_util::future::OptionFuture;
use holdover_guest::protocol::{
    Exit, Fault, FaultKind, Input, Launch, Lifetime, Output, ProcessInfo, ProcessRequest,
    ProcessState, Reply,
};

use super::call::{Call, Incoming};
use super::guest::{Guest, cancelled};
use super::script::{Life, Process, SIGKILL, Stream};
use super::tree::Result;

const SIGTERM: i32 = 15;

/// Dropping it kills the process.
struct Running {
    process: Process,
    lifetime: Lifetime,
    child: Option<u32>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.process.kill(SIGKILL);
    }
}

/// The processes of one boot.
#[derive(Default)]
pub struct Table {
    running: Vec<Running>,
    named: BTreeMap<String, (Process, Lifetime)>,
    ended_children: HashSet<u32>,
}

impl Table {
    pub fn stop(&mut self, ends_services: bool) {
        let stays = |lifetime| lifetime != Lifetime::Lease && !ends_services;
        self.running.retain(|running| stays(running.lifetime));
        self.named.retain(|_, (_, lifetime)| stays(*lifetime));
        self.ended_children.clear();
    }

    pub fn end_child(&mut self, child: u32) {
        self.running.retain(|running| running.child != Some(child));
        self.ended_children.insert(child);
    }

    pub fn any_runs(&self) -> bool {
        self.running.iter().any(|running| running.process.exit().is_none())
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        self.named
            .iter()
            .map(|(name, (process, lifetime))| describe(name, process, *lifetime))
            .collect()
    }

    pub fn finished_services(&self) -> Vec<String> {
        let finished = |info: &ProcessInfo| {
            (info.lifetime, info.state) == (Lifetime::Service, ProcessState::Ended)
        };
        self.list().into_iter().filter(finished).map(|info| info.name).collect()
    }
}

fn describe(name: &str, process: &Process, lifetime: Lifetime) -> ProcessInfo {
    let Life { exit, output, .. } = &*process.0.borrow();
    let state = match exit {
        None => ProcessState::Running,
        Some(exit) if lifetime == Lifetime::Service && exit.code != Some(0) => {
            ProcessState::Suspended
        }
        Some(_) => ProcessState::Ended,
    };
    let output_bytes = output.iter().map(|(_, bytes)| bytes.len() as u64).sum();
    ProcessInfo {
        name: name.into(),
        pid: 2,
        lifetime,
        state,
        restarts: 0,
        exit: *exit,
        output_bytes,
    }
}

fn start(guest: &Guest, name: Option<&str>, launch: Launch, lifetime: Lifetime) -> Result<Process> {
    guest.with(|container, boot| {
        let (table, child) = (&mut boot.processes, launch.child);
        if child.is_some_and(|child| table.ended_children.contains(&child)) {
            return Err(cancelled());
        } else if let Some(name) = name
            && table.named.get(name).is_some_and(|(process, _)| process.exit().is_none())
        {
            return Err(Fault::new(
                FaultKind::ProcessExists,
                format!("a process named {name:?} is running"),
            ));
        }
        let process = Process::start(guest, container, launch)?;
        table.running.retain(|running| running.process.exit().is_none());
        table.running.push(Running { process: process.clone(), lifetime, child });
        table.named.extend(name.map(|name| (name.into(), (process.clone(), lifetime))));
        Ok(process)
    })
}

/// Waits for the piece of output with this index, or for the end. Meanwhile it passes input on.
async fn next_output(
    call: &mut Call,
    process: &Process,
    index: usize,
) -> Option<(Stream, Vec<u8>)> {
    loop {
        tokio::select! {
            output = process.until(|life| life.output.get(index).cloned().map(Some).or(life.exit.map(|_| None))) => return output,
            incoming = call.next() => match incoming {
                Incoming::Input(Input::Data { bytes }) => process.feed(Some(bytes)),
                Incoming::Input(Input::End) => process.feed(None),
                Incoming::Input(_) => {}
                Incoming::Signal(signal) => process.kill(signal),
            },
        }
    }
}

/// Ends after that time, or never.
async fn time_out(millis: Option<u64>) {
    if OptionFuture::from(millis.map(Duration::from_millis).map(tokio::time::sleep)).await.is_none()
    {
        std::future::pending().await
    }
}

pub async fn run(
    call: &mut Call,
    launch: Launch,
    timeout_ms: Option<u64>,
    output_limit: Option<u64>,
) -> Result<Reply> {
    let process = start(&call.guest, None, launch, Lifetime::Lease)?;
    let _killed_if_cancelled =
        Running { process: process.clone(), lifetime: Lifetime::Lease, child: None };
    let relay = async {
        let (mut allowance, mut truncated) = ([output_limit.unwrap_or(u64::MAX); 2], false);
        for index in 0.. {
            let Some((stream, mut bytes)) = next_output(call, &process, index).await else { break };
            let left = &mut allowance[stream as usize];
            truncated |= bytes.len() as u64 > *left;
            bytes.truncate(*left as usize);
            *left -= bytes.len() as u64;
            match stream {
                _ if bytes.is_empty() => {}
                Stream::Stdout => call.send(Output::Data { bytes }).await,
                Stream::Stderr => call.send(Output::Stderr { bytes }).await,
            }
        }
        Exit { truncated, ..process.exit().unwrap_or_default() }
    };
    let enforce_limit = async {
        time_out(timeout_ms).await;
        process.end(Exit { signal: Some(SIGKILL), timed_out: true, ..Exit::default() });
        std::future::pending().await
    };
    tokio::select! {
        exit = relay => Ok(Reply::Exited { exit }),
        never = enforce_limit => never,
    }
}

/// Sends a background process's output from `offset`: what there is, or with `follow` all of it.
async fn send_log(call: &mut Call, process: &Process, offset: u64, follow: bool) {
    let (count, mut position) =
        (if follow { usize::MAX } else { process.0.borrow().output.len() }, 0);
    for index in 0..count {
        let Some((_, bytes)) = next_output(call, process, index).await else { break };
        let (start, end) = (position.max(offset), position + bytes.len() as u64);
        if start < end {
            call.send(Output::Log {
                offset: start,
                bytes: bytes[(start - position) as usize..].into(),
            })
            .await;
        }
        position = end;
    }
}

pub async fn serve(call: &mut Call, request: ProcessRequest) -> Result<Reply> {
    use ProcessRequest::*;
    let guest = call.guest.clone();
    let name = match &request {
        Table => return Ok(Reply::Table { rows: Vec::new() }),
        List => {
            return guest.with(|_, boot| Ok(Reply::Processes { processes: boot.processes.list() }));
        }
        Start { name, launch, lifetime } => {
            start(&guest, Some(name), launch.clone(), *lifetime).map(|_| name)?
        }
        Resume { name, launch } => {
            start(&guest, Some(name), launch.clone(), Lifetime::Service).map(|_| name)?
        }
        Read { name, .. }
        | Write { name, .. }
        | Signal { name, .. }
        | Wait { name, .. }
        | Stop { name, .. }
        | Attach { name, .. } => name,
    };
    let missing = || Fault::new(FaultKind::NoSuchProcess, format!("no process is named {name:?}"));
    let (process, lifetime) =
        guest.with(|_, boot| boot.processes.named.get(name).cloned().ok_or_else(missing))?;
    match request {
        List | Table | Start { .. } | Resume { .. } => {}
        Read { offset, follow, .. } => send_log(call, &process, offset, follow).await,
        Attach { offset, .. } => {
            call.send(Output::Connected).await;
            send_log(call, &process, offset, true).await
        }
        Write { close, .. } => {
            while let Some(bytes) = call.receive_data().await {
                process.feed(Some(bytes));
            }
            close.then(|| process.feed(None));
        }
        Signal { signal, .. } => process.kill(signal),
        Wait { timeout_ms, .. } => tokio::select! {
            _ = process.until(|life| life.exit) => {}
            () = time_out(timeout_ms) => {}
        },
        Stop { .. } => {
            process.kill(SIGTERM);
            guest.with(|_, boot| Ok(boot.processes.named.remove(name)))?;
            let info =
                ProcessInfo { state: ProcessState::Ended, ..describe(name, &process, lifetime) };
            return Ok(Reply::Processes { processes: vec![info] });
        }
    }
    Ok(Reply::Processes { processes: vec![describe(name, &process, lifetime)] })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::task::{Context, Wake, Waker};

    use tokio_util::sync::CancellationToken;

    use super::super::machine::Boot;
    use super::*;

    /// Stands for the call that would report a process's end, on another thread.
    #[derive(Default)]
    struct Reporter {
        connection: CancellationToken,
        was_too_late: AtomicBool,
    }

    impl Wake for Reporter {
        fn wake(self: Arc<Self>) {
            self.was_too_late.store(self.connection.is_cancelled(), SeqCst);
        }
    }

    #[test]
    fn a_container_that_stops_reports_no_exit_of_the_commands_that_die_with_it() {
        let (reporter, process) = (Arc::new(Reporter::default()), Process::default());
        let running = Running { process: process.clone(), lifetime: Lifetime::Lease, child: None };
        let boot = Boot {
            connection: Some(reporter.connection.clone().drop_guard()),
            processes: Table { running: vec![running], ..Table::default() },
            ..Boot::default()
        };
        let (waker, mut exit) =
            (Waker::from(reporter.clone()), Box::pin(process.until(|life| life.exit)));
        assert!(exit.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());

        drop(boot);
        assert!(reporter.was_too_late.load(SeqCst));
    }
}
