//! Terminals: in the library, over a WebSocket, and through `holdover shell` in a real one.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;

use futures_util::{SinkExt, StreamExt};
use holdover::{Command, Lifetime, Terminal, TerminalEvent, TerminalSize};
use rustix::{pty, termios};
use serde_json::json;
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

/// Reads until `text` has been shown, and gives the offset after it.
async fn until_shown(terminal: &mut Terminal, text: &str) -> u64 {
    let mut shown = String::new();
    loop {
        let event = tokio::time::timeout(PATIENCE, terminal.next()).await;
        let Ok(Some(Ok(TerminalEvent::Output(output)))) = event else {
            panic!("{text:?} never came: {event:?} after {shown:?}")
        };
        shown.push_str(&String::from_utf8_lossy(&output.bytes));
        if shown.contains(text) {
            return output.end();
        }
    }
}

#[tokio::test]
async fn a_terminal_can_be_resized_left_and_attached_again() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        let size = TerminalSize { columns: 100, rows: 30 };
        let mut terminal = lease
            .open_terminal("main", Command::argv(["sh"]), size, Lifetime::Workspace)
            .await
            .unwrap();
        let keys = terminal.keyboard();
        keys.write("X=kept; stty size >/dev/tty\r").await.unwrap();
        until_shown(&mut terminal, "30 100").await;
        keys.resize(TerminalSize { columns: 61, rows: 17 }).await.unwrap();
        keys.write("stty size\r").await.unwrap();
        let offset = until_shown(&mut terminal, "17 61").await;
        lease
            .process("main")
            .attach(0)
            .await
            .unwrap()
            .keyboard()
            .write("touch typed\r")
            .await
            .unwrap();
        until_exists(&lease, "typed").await;
        lease.release().await.unwrap();
        assert_eq!(
            code(terminal.filter(|event| std::future::ready(event.is_err())).next().await.unwrap()),
            "lease_ended"
        );

        let lease = holdover.acquire(lease.scope().clone()).await.unwrap();
        let mut terminal = lease.process("main").attach(offset).await.unwrap();
        terminal.keyboard().write("echo $X-$X\r").await.unwrap();
        until_shown(&mut terminal, "kept-kept").await;

        let lease = cycle(holdover, lease).await;
        let terminal = lease.process("main").attach(0).await.unwrap();
        terminal.keyboard().write("sleep 600 & test -t 0 && exit 7\r").await.unwrap();
        let Some(Ok(TerminalEvent::Exit(ended))) = terminal.collect::<Vec<_>>().await.pop() else {
            panic!("no exit")
        };
        assert_eq!(ended.status.unwrap().code, Some(7));
        lease.process("main").stop().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn an_attached_reader_that_is_slow_misses_nothing() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let flood = "read go; head -c 6000000 /dev/zero; touch done";
    let terminal = lease
        .open_terminal("flood", flood, TerminalSize::default(), Lifetime::Lease)
        .await
        .unwrap();
    terminal.keyboard().write("\r").await.unwrap();
    until("more is waiting than is kept", async || {
        lease.process("flood").info().await.unwrap().output_bytes > 1 << 20
    })
    .await;
    sh(&lease, "sleep 0.5; test ! -e done").await;
    let zeros = |event| match event {
        Ok(TerminalEvent::Output(output)) => output.bytes.iter().filter(|byte| **byte == 0).count(),
        _ => 0,
    };
    assert_eq!(terminal.map(zeros).collect::<Vec<_>>().await.iter().sum::<usize>(), 6_000_000);
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_websocket_carries_keys_sizes_and_the_exit() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let process = json!({"name": "t", "command": "read name; stty size; echo hi $name; exit 3", "terminal": {"columns": 80, "rows": 24}});
    server.post(&format!("{lease}/processes"), process).await.expect(201);
    let attach = format!("{lease}/processes/t/attach");
    server.get(&attach).await.refused(400, "invalid_request");

    let mut wrong = server.socket(&attach).await;
    wrong.send(Message::text("ls")).await.unwrap();
    assert!(wrong.next().await.unwrap().unwrap().to_text().unwrap().contains("invalid_request"));

    let mut socket = server.socket(&attach).await;
    socket.send(Message::text(r#"{"columns": 33, "rows": 11}"#)).await.unwrap();
    socket.send(Message::binary("you\r")).await.unwrap();
    let mut shown = Vec::new();
    let exit = loop {
        match socket.next().await.unwrap().unwrap() {
            Message::Text(text) => break serde_json::from_str::<serde_json::Value>(&text).unwrap(),
            other => shown.extend(other.into_data()),
        }
    };
    assert_eq!(
        (&shown[..], &exit["type"], &exit["exit_code"]),
        (&b"you\r\n11 33\r\nhi you\r\n"[..], &json!("exit"), &json!(3))
    );
    server.release(&lease).await;
    server.stop(&rig).await;
}

/// A pseudo-terminal of the host, with the test at its keyboard.
struct Console {
    master: File,
    slave: File,
    shown: watch::Receiver<String>,
    seen: usize,
}

impl Console {
    fn open() -> Self {
        let master = File::from(
            pty::openpt(
                pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC,
            )
            .unwrap(),
        );
        pty::grantpt(&master).and_then(|()| pty::unlockpt(&master)).unwrap();
        let name = pty::ptsname(&master, Vec::new()).unwrap();
        let flags =
            rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NOCTTY | rustix::fs::OFlags::CLOEXEC;
        let slave = rustix::fs::open(
            std::ffi::OsStr::from_bytes(name.as_bytes()),
            flags,
            rustix::fs::Mode::empty(),
        )
        .unwrap()
        .into();
        let ((show, shown), mut screen) =
            (watch::channel(String::new()), master.try_clone().unwrap());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = screen.read(&mut buffer) {
                show.send_modify(|shown| {
                    shown.push_str(&String::from_utf8_lossy(&buffer[..length]))
                });
            }
        });
        let console = Self { master, slave, shown, seen: 0 };
        console.resize(90, 25);
        console
    }

    fn resize(&self, ws_col: u16, ws_row: u16) {
        termios::tcsetwinsize(
            &self.master,
            termios::Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
    }

    fn modes(&self) -> String {
        format!("{:?}", termios::tcgetattr(&self.slave).unwrap())
    }

    async fn shell(&mut self, rig: &Rig, args: &[&str]) -> tokio::process::Child {
        let (mut command, tty) =
            (rig.command(&[&["shell"], args].concat()), || self.slave.try_clone().unwrap());
        let shell =
            command.env("TERM", "xterm").stdin(tty()).stdout(tty()).stderr(tty()).spawn().unwrap();
        self.expect("", "/workspace #").await;
        shell
    }

    async fn expect(&mut self, keys: &str, text: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
        let seen = self.seen;
        drop(
            tokio::time::timeout(
                PATIENCE,
                self.shown.wait_for(|shown| shown[seen..].contains(text)),
            )
            .await,
        );
        let shown = self.shown.borrow();
        self.seen += shown[seen..]
            .find(text)
            .unwrap_or_else(|| panic!("{text:?} never came: {:?}", &shown[seen..]))
            + text.len();
    }
}

#[tokio::test]
async fn shell_feels_like_ssh_and_always_puts_the_terminal_back() {
    let (rig, mut console) = (Rig::new("").await, Console::open());
    let cooked = console.modes();
    let mut shell = console.shell(&rig, &["a"]).await;
    assert_ne!(console.modes(), cooked);
    console
        .expect(
            "printf '\\033[31m%s\\033[0m\\n' $TERM; stty size\r",
            "\x1b[31mxterm\x1b[0m\r\n25 90",
        )
        .await;
    console.resize(70, 20);
    signal(&shell, "WINCH").await;
    console.expect("until stty size | grep '20 .0'; do :; done\r", "20 70").await;
    console.expect("sh -c 'echo on$?; exec sleep 600'\r", "on0").await;
    console.expect("\x1a", "Stopped").await;
    // The job's SIGCHLD can interrupt what busybox's shell itself writes to a terminal.
    console
        .expect("bg; until jobs > /tmp/jobs; grep Runn /tmp/jobs; do :; done\r", "Running")
        .await;
    console.expect("sh -c 'echo again$?; exec sleep 601'\r", "again0").await;
    console.expect("\x03", "/workspace #").await;
    console.expect("echo status $?\r", "status 130").await;
    console.expect("vi note\r", "- note").await;
    console.expect("itypéd in vi", "in vi").await;
    console.expect("\x1b", "- note").await;
    console.expect(":wq\r", "/workspace #").await;
    console.expect("exit 7\r", "").await;
    assert_eq!((shell.wait().await.unwrap().code(), console.modes()), (Some(7), cooked.clone()));
    assert!(rig.cli(&["cat", "a:/workspace/note"]).await.ends_with("d in vi\n"));

    let mut shell = console.shell(&rig, &["a", "--session", "work"]).await;
    console.expect("X=kept; echo $X-1\r", "kept-1").await;
    console.expect("~.", "left work").await;
    assert_eq!((shell.wait().await.unwrap().code(), console.modes()), (Some(0), cooked.clone()));
    let mut shell = console.shell(&rig, &["a", "--session", "work"]).await;
    console.expect("echo $X-2; vi other\r", "kept-2").await;
    console.expect("", "\x1b[?1049h").await;
    signal(&shell, "TERM").await;
    console.expect("", "\x1b[?1049l").await;
    assert_eq!((shell.wait().await.unwrap().code(), console.modes()), (Some(143), cooked.clone()));

    let mut shell = console.shell(&rig, &["a"]).await;
    docker(&["rm", "--force", &rig.containers().await[0]]).await;
    console.expect("", "the sandbox was lost").await;
    assert_eq!((shell.wait().await.unwrap().code(), console.modes()), (Some(125), cooked));
    rig.assert_nothing_left().await;
}
