//! Runs a template's set-up commands.

use crate::sandbox::Port;
use crate::{Command, Error, Result, Template};

pub async fn run(port: &Port, template: &Template) -> Result<()> {
    for (position, text) in template.setup.iter().enumerate() {
        let output = port.exec(Command::shell(text), template).await?;
        if !output.status.success() {
            // What it wrote is left out of the message, which goes to logs and events.
            return Err(Error::Setup(format!(
                "command {} of `setup` {}; run it with `holdover run` to see why",
                position + 1,
                output.status
            )));
        }
    }
    Ok(())
}
