//! The fake, with just enough of a shell for the tests that run on it and on Docker alike.

use holdover::testing::{Fake, Run};
use holdover::{Holdover, Settings};

/// In the place of an image, this gives a [`Rig`](super::Rig) that has no Docker.
pub const FAKE: &str = "fake";

pub async fn start(settings: Settings) -> Holdover {
    let holdover = Holdover::fake_with(settings).await.unwrap();
    Fake::of(&holdover).unwrap().script("", async |run| {
        for command in run.text().split("; ") {
            if let Err(error) = interpret(&run, command).await {
                run.stderr(error.to_string());
                return 1;
            }
        }
        0
    });
    holdover
}

async fn interpret(run: &Run, command: &str) -> holdover::Result<()> {
    let (command, file) =
        command.split_once(" > ").map_or((command, None), |(command, file)| (command, Some(file)));
    let expand = |word| str::strip_prefix(word, '$').map_or(Some(word), |name| run.env(name));
    let output = match Vec::from_iter(command.split(' ').filter_map(expand))[..] {
        ["set", "-e"] | ["true"] => Vec::new(),
        ["echo", ref words @ ..] => (words.join(" ") + "\n").into(),
        ["cat"] => run.stdin().await,
        ["cat", file] => run.read(file)?,
        ["ls"] | ["ls", "-A"] => {
            run.list("")?.into_iter().map(|name| name + "\n").collect::<String>().into()
        }
        ["sleep", "600"] => std::future::pending().await,
        _ => panic!("the fake's shell does not know {command:?}"),
    };
    match file {
        Some(file) => run.write(file, output)?,
        None => run.stdout(output),
    }
    Ok(())
}
