//! Runs a template's set-up commands.

use crate::guest::Client;
use crate::model::{Command, Error, Result, printable};
use crate::settings::Template;

/// How much of each of a failed command's two outputs its error shows.
const SHOWN: usize = 1000;

pub async fn run(client: &Client, template: &Template) -> Result<()> {
    for (position, text) in (1..).zip(&template.setup) {
        let ran = client.exec(Command::shell(text), template).await?;
        if !ran.status.success() {
            let last =
                [&ran.stdout, &ran.stderr].map(|bytes| &bytes[bytes.len().saturating_sub(SHOWN)..]);
            let output = printable(String::from_utf8_lossy(&last.concat()).trim());
            return Err(Error::SetupCommand { position, status: ran.status.to_string(), output });
        }
    }
    Ok(())
}
