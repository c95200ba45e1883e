//! Runs a template's set-up commands.

use crate::error::printable;
use crate::sandbox::Port;
use crate::{Command, Error, Result, Template};

/// How much of each of a failed command's two outputs its error shows.
const SHOWN: usize = 1000;

pub async fn run(port: &Port, template: &Template) -> Result<()> {
    for (position, text) in (1..).zip(&template.setup) {
        let ran = port.exec(Command::shell(text), template).await?;
        if !ran.status.success() {
            let last =
                [&ran.stdout, &ran.stderr].map(|bytes| &bytes[bytes.len().saturating_sub(SHOWN)..]);
            let output = printable(String::from_utf8_lossy(&last.concat()).trim());
            return Err(Error::SetupCommand { position, status: ran.status.to_string(), output });
        }
    }
    Ok(())
}
