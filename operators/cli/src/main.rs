//! The `ddlake` command line. Data goes to standard output, and everything else to standard error.

mod delete;
mod history;
mod jobs;
mod load;
mod maintain;
mod monitor;
mod observe;
mod output;
mod read;
mod replicate;
mod spelling;
mod watch;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use differential_deltalake_core::error::{ErrorKind, Result, bail};
use differential_deltalake_core::options::{TableLocation, set_spelling};

/// The exit code of a command that Ctrl-C stopped.
const INTERRUPTED: u8 = 130;

/// Keeps Delta tables from files, databases, topics, other tables and SQL, exactly once, and looks after them
#[derive(Parser)]
#[command(
    name = "ddlake",
    version,
    after_help = "\
Exit codes: 1 a worker was lost, 2 bad arguments or SQL, 3 bad input, 4 a missing or damaged table, 5 the store or a server
failed, 6 another writer came between, 130 interrupted. `ddlake help COMMAND` has examples."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    observe: observe::MonitoringFlags,
}

#[derive(Subcommand)]
enum Command {
    Load(load::LoadArguments),
    Sql(load::SqlArguments),
    Replicate(replicate::ReplicateArguments),
    Read(read::ReadArguments),
    Changes(read::ChangesArguments),
    History(history::HistoryArguments),
    Delete(delete::DeleteArguments),
    Optimize(maintain::OptimizeArguments),
    Vacuum(maintain::VacuumArguments),
    Verify(maintain::VerifyArguments),
    Restore(maintain::RestoreArguments),
    Advise(watch::AdviseArguments),
    Monitor(watch::MonitorArguments),
    /// Print a shell's completions
    #[command(
        after_help = "Examples:\n  source <(ddlake completions bash)\n  ddlake completions fish > ~/.config/fish/completions/ddlake.fish"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// The parser's message quotes the argument at fault, which may have a password.
fn refuse_usage(error: &clap::Error) -> ExitCode {
    let may_be_secret = |own: &String| (own.contains("://") && own.contains('@')) || own.contains("password=");
    let secrets = error.context().map(|(_, value)| value.to_string()).filter(may_be_secret);
    let hidden = secrets.fold(error.to_string(), |message, own| message.replace(&own, "<hidden>"));
    if hidden == error.to_string() {
        error.exit();
    }
    hidden.lines().for_each(say);
    ExitCode::from(2)
}

fn main() -> ExitCode {
    let Arguments { command, observe } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return refuse_usage(&error),
    };
    set_spelling(spelling::as_flag);
    let done = observe.start().and_then(|()| match command {
        Command::Load(arguments) => arguments.run(),
        Command::Sql(arguments) => arguments.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "ddlake", &mut script);
            print(|out| out.write_all(&script))
        }
        Command::Replicate(arguments) => arguments.run(),
        Command::Read(arguments) => arguments.run(),
        Command::Changes(arguments) => arguments.run(),
        Command::History(arguments) => arguments.run(),
        Command::Delete(arguments) => arguments.run(),
        Command::Optimize(arguments) => arguments.run(),
        Command::Vacuum(arguments) => arguments.run(),
        Command::Verify(arguments) => arguments.run(),
        Command::Restore(arguments) => arguments.run(),
        Command::Advise(arguments) => arguments.run(),
        Command::Monitor(arguments) => arguments.run(),
    });
    let Err(error) = done else { return ExitCode::SUCCESS };
    if observe::is_json() {
        tracing::error!(target: observe::USER_MESSAGES, kind = ?error.kind(), error = error.to_string(), "the command failed");
    } else {
        say(&format!("error: {error}"));
    }
    ExitCode::from(match error.kind() {
        ErrorKind::Aborted if jobs::interrupted() => INTERRUPTED,
        ErrorKind::Options => 2,
        ErrorKind::Data | ErrorKind::Schema => 3,
        ErrorKind::Table => 4,
        ErrorKind::Storage => 5,
        ErrorKind::Conflict | ErrorKind::Fenced => 6,
        _ => 1,
    })
}

/// The table that a command works on.
#[derive(clap::Args)]
struct TableArguments {
    /// The table's folder or URL, or its name in a catalog
    table: String,
    /// An option, such as storage.aws_region=eu-west-1 or catalog=glue
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

impl TableArguments {
    /// Returns the table's location with its storage options, and the settings whose names are in `others`. Any other
    /// setting is an error.
    fn open(&self, others: &[&str]) -> Result<(TableLocation, Vec<(&str, &str)>)> {
        let (mut location, mut rest) = (TableLocation::new(&self.table), Vec::new());
        for (key, value) in properties(&self.settings)? {
            match key.split('.').next() {
                Some("storage" | "catalog") if location.set(key, value)? => {}
                _ if others.contains(&key) => rest.push((key, value)),
                _ => {
                    let others: String = others.iter().map(|other| format!("`{other}`, ")).collect();
                    bail!(
                        Options,
                        "this command takes only {others}`catalog`, `catalog.*` and `storage.*` options; leave {key:?} out"
                    )
                }
            }
        }
        Ok((location, rest))
    }
}

/// Writes data to standard output. A closed pipe, as after `| head`, is not an error.
fn print(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            bail!(Storage, "cannot write the output: {cause}")
        }
        _ => Ok(()),
    }
}

/// Formats a number with its noun, such as `1 file` or `2 files`.
fn count(count: u64, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

/// Writes a line for the user to standard error, or to the log if that is JSON.
fn say(line: &str) {
    if observe::is_json() {
        return tracing::info!(target: observe::USER_MESSAGES, "{line}");
    }
    // If standard error is closed, there is nowhere to report that.
    writeln!(std::io::stderr(), "{}", printable(line)).unwrap_or_default();
}

/// Escapes control characters, so that text from files and tables cannot control the terminal.
fn printable(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect()
}

/// Parses `KEY=VALUE`. The error leaves the text out, since it may be a secret.
fn properties(settings: &[String]) -> Result<Vec<(&str, &str)>> {
    let malformed =
        || differential_deltalake_core::error::error!(Options, "a `--set` has no `=`; write `--set KEY=VALUE`");
    settings
        .iter()
        .map(|setting| setting.split_once('=').map(|(key, value)| (key.trim(), value)).ok_or_else(malformed))
        .collect()
}
