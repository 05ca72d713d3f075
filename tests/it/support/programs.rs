//! Other programs: Python, `ddlake` and the examples.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// A process that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Fails unless it ended with an error, not a panic, whose message has all of `words`.
    #[track_caller]
    pub fn refused(self, words: &[&str]) -> Self {
        assert!(matches!(self.code, Some(1..=6)) && !self.stderr.contains("panicked"), "{self:?}");
        super::assert_says(&self.stderr, words);
        self
    }
}

/// A running process, which is killed when dropped.
pub struct Running {
    pub child: Child,
    outputs: [tempfile::NamedTempFile; 2],
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let outputs = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        command.stdin(Stdio::piped()).stdout(outputs[0].reopen().unwrap()).stderr(outputs[1].reopen().unwrap());
        Self { child: command.spawn().unwrap_or_else(|cause| panic!("{command:?}: {cause}")), outputs }
    }

    pub fn signal(&self, name: &str) {
        let kill = Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.child.id())).status();
        assert!(kill.unwrap().success());
    }

    pub fn stdout(&self) -> String {
        std::fs::read_to_string(&self.outputs[0]).unwrap()
    }

    pub fn stderr(&self) -> String {
        std::fs::read_to_string(&self.outputs[1]).unwrap()
    }

    /// The `HOST:PORT` of the first URL that it prints.
    pub fn address(&self) -> String {
        let address = || Some(self.stderr().split_once("http://")?.1.split_once('/')?.0.to_owned());
        eventually("it listens", || address().is_some());
        address().unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(mut self) -> Ran {
        drop(self.child.stdin.take());
        eventually("the process ends", || self.has_ended());
        let [stdout, stderr] = self.outputs.each_ref().map(|file| std::fs::read_to_string(file).unwrap());
        Ran { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// Waits for something that must happen. The deadline only turns a hang into a failure.
#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let began = Instant::now();
    while !happened() {
        assert!(began.elapsed() < Duration::from_secs(300), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(3));
    }
}

/// The command, which `tests/run` builds into the folder above this test's own.
pub fn ddlake_path() -> &'static str {
    static PATH: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name("ddlake");
        assert!(path.exists(), "ddlake is not built; run the tests with tests/run");
        path.to_str().unwrap().into()
    });
    &PATH
}

pub fn ddlake_command<S: AsRef<std::ffi::OsStr>>(arguments: &[S]) -> Command {
    let mut command = Command::new(ddlake_path());
    command.args(arguments).env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

#[track_caller]
pub fn ddlake<S: AsRef<std::ffi::OsStr>>(arguments: &[S]) -> Ran {
    Running::start(&mut ddlake_command(arguments)).wait()
}

impl super::Table {
    /// `ddlake load` into this table. `flags` are split at spaces.
    pub fn load_command(&self, inputs: &[&str], flags: &str) -> Command {
        let mut command = ddlake_command(&["load", "--table", self.name()]);
        command.args(inputs).args(flags.split_whitespace());
        command
    }

    #[track_caller]
    pub fn load(&self, inputs: &[&str], flags: &str) -> Ran {
        Running::start(&mut self.load_command(inputs, flags)).wait()
    }
}

/// Loads files of these contents into a new table, and gives its columns and rows.
#[track_caller]
pub fn loaded(contents: &[impl AsRef<[u8]>], flags: &str) -> (String, String) {
    let table = super::Table::new();
    let files: Vec<_> =
        contents.iter().enumerate().map(|(nth, content)| table.file(&nth.to_string(), content)).collect();
    table.load(&files.iter().map(String::as_str).collect::<Vec<_>>(), flags).ok();
    (table.columns().join(", ").replace('?', ""), table.rows().join(" "))
}

/// `tests/run` builds the examples beside the command.
pub fn example(name: &str) -> Command {
    let path = Path::new(ddlake_path()).with_file_name("examples").join(name);
    assert!(path.exists(), "the example {name} is not built; run the tests with tests/run");
    Command::new(path)
}

pub fn python_command() -> Command {
    let mut command = Command::new(needed("DDLAKE_PYTHON"));
    command.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/python")).env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

/// Runs Python with `tests/python/readers.py` imported, and fails if it does.
#[track_caller]
pub fn python(code: &str, arguments: &[&str]) {
    let imports = "import sys, datetime, decimal, pyarrow as pa, pyarrow.parquet as pq\n\
                   from deltalake import DeltaTable, write_deltalake\nfrom readers import *\n";
    // Some readers' threads abort the interpreter as it shuts down.
    let code = format!("{imports}{code}\nimport os; sys.stdout.flush(); os._exit(0)");
    Running::start(python_command().arg("-c").arg(code).args(arguments)).wait().ok();
}

/// What runs Python with the table opened by `deltalake` as `table`.
pub fn outside(table: &super::Table, code: &'static str) -> impl Fn() + use<> {
    let path = table.name().to_owned();
    move || python(&format!("table = DeltaTable(sys.argv[1])\n{code}"), &[&path])
}

/// The value of a variable that the test says it needs, with `#[ignore = "needs VARIABLE"]`.
pub fn needed(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("this test needs {variable}; run the tests with tests/run"))
}

/// A file of the outside material that `SHARED_DIR` names.
pub fn shared(path: &str) -> PathBuf {
    Path::new(&needed("SHARED_DIR")).join(path)
}

/// Checks a table against the protocol with the outside checker, or says past the harness's capture that it cannot.
#[track_caller]
pub fn check_table(table: &Path) {
    if std::env::var_os("SHARED_DIR").is_none() {
        return writeln!(std::io::stderr(), "not run: the protocol checker, which needs SHARED_DIR")
            .unwrap_or_default();
    }
    Running::start(python_command().arg(shared("tools/check_table.py")).arg(table)).wait().ok();
}

/// Unpacks an archive of the outside material beside a table.
pub fn extract(scratch: &super::Table, archive: &str) {
    Running::start(Command::new("tar").arg("xzf").arg(shared(archive)).current_dir(scratch.scratch.path())).wait().ok();
}

/// The folders of the `count` reference tables of a kind. A golden one holds `delta` and `expected`.
pub fn unpack(scratch: &super::Table, kind: &str, count: usize) -> Vec<PathBuf> {
    extract(scratch, "data/reference-tables.tar.gz");
    let folders: Vec<_> =
        std::fs::read_dir(scratch.scratch.path().join(kind)).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(folders.len(), count);
    folders
}

/// A host file of free loopback ports.
pub fn hostfile(table: &super::Table, processes: usize) -> String {
    let listeners: Vec<_> = (0..processes).map(|_| std::net::TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    table.file(
        "hosts",
        listeners.iter().map(|listener| format!("{}\n", listener.local_addr().unwrap())).collect::<String>(),
    )
}

/// The whole reply to a request, such as `GET /health`, that names `host`.
pub fn http(address: &str, request: &str, host: &str) -> String {
    let mut socket = std::net::TcpStream::connect(address).unwrap();
    write!(socket, "{request} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
    std::io::read_to_string(socket).unwrap()
}

/// Runs a script of `tests/python` with `ddlake`, a scratch folder and the program that `variable` names.
#[track_caller]
pub fn scenario(script: &str, variable: &str) {
    let program = needed(variable);
    let (scratch, mut command) = (tempfile::tempdir().unwrap(), python_command());
    command.args(["-m", script, ddlake_path()]).arg(scratch.path()).arg(program);
    Running::start(&mut command).wait().ok();
}

/// The value of the first series at `/metrics` whose line begins with `ddlake_` and `name`, and has `label`.
pub fn metric(address: &str, name: &str, label: &str) -> Option<f64> {
    let (text, name) = (http(address, "GET /metrics", address), format!("ddlake_{name}{{"));
    text.lines().find(|line| line.starts_with(&name) && line.contains(label))?.rsplit(' ').next()?.parse().ok()
}
