//! Exporting and importing definitions. The broker alone interprets them: their bytes pass unchanged.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use ureq::http::Method;

use super::column::{as_items, format_plain};
use super::error::{CtlError, ExitStatus, Result};
use super::output::print_warning;
use super::{Ctl, read_stdin};

#[derive(clap::Args)]
pub struct FileArg {
    /// A file, or - for the standard stream
    #[arg(default_value = "-")]
    file: PathBuf,
    #[arg(long, hide = true, value_parser = ["json"], ignore_case = true)]
    format: Option<String>,
}

impl FileArg {
    fn path(&self) -> Option<&Path> {
        Some(&*self.file).filter(|&file| file != "-")
    }

    fn to_io_error(&self, verb: &str, error: io::Error) -> CtlError {
        CtlError::new(
            ExitStatus::BadData,
            format!("cannot {verb} {}: {error}", self.file.display()),
        )
    }
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Write all users, vhosts, policies, exchanges, queues and bindings as JSON
    ExportDefinitions(FileArg),
    /// Add the definitions that Trivium or RabbitMQ exported
    ImportDefinitions {
        #[command(flatten)]
        file_arg: FileArg,
        /// Accepted for `rabbitmqctl`'s scripts. The whole file is always applied.
        #[arg(long, hide = true)]
        skip_if_unchanged: bool,
    },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        match self {
            Self::ExportDefinitions(file_arg) => export_definitions(ctl, &file_arg),
            Self::ImportDefinitions { file_arg, .. } => import_definitions(ctl, &file_arg),
        }
    }
}

fn export_definitions(ctl: &Ctl, file_arg: &FileArg) -> Result {
    #[derive(Deserialize)]
    struct Export {
        #[serde(default)]
        trivium_notes: Vec<String>,
    }

    if let Some(file) = file_arg.path().map(Path::display) {
        ctl.out.print_banner(format!("Exporting definitions in JSON to a file at \"{file}\" ..."));
    }
    let bytes = ctl.request(&["definitions"])?.send_bytes(Method::GET, Vec::new())?;
    ctl.get_api()?.parse_json::<Export>(&bytes)?.trivium_notes.iter().for_each(print_warning);
    let Some(file) = file_arg.path() else {
        return ctl.out.print_json(&String::from_utf8_lossy(&bytes));
    };
    write_private_file(file, &bytes).map_err(|error| file_arg.to_io_error("write", error))
}

/// Writes a file that only its owner can read, even if it existed before, because it contains
/// password hashes.
fn write_private_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    const MODE: u32 = 0o600;
    let mut file = File::options().write(true).create(true).truncate(true).mode(MODE).open(path)?;
    // The path may be a device or a pipe, whose mode must stay.
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(MODE))?;
    }
    file.write_all(bytes)
}

fn import_definitions(ctl: &Ctl, file_arg: &FileArg) -> Result {
    let bytes = match file_arg.path() {
        Some(file) => {
            let name = file.display();
            ctl.out.print_banner(format!(
                "Importing definitions in JSON from a file at \"{name}\" ..."
            ));
            fs::read(file).map_err(|error| file_arg.to_io_error("read", error))?
        }
        None => {
            ctl.out.print_banner("Importing definitions in JSON from standard input ...");
            read_stdin()?
        }
    };
    let response = ctl.request(&["definitions"])?.send_json(Method::POST, bytes)?;
    for skipped in as_items(&response["skipped"]) {
        print_warning(format!("Skipped: {}", format_plain(skipped)));
    }
    ctl.out.print_banner("Successfully imported the definitions.");
    Ok(())
}
