//! A running `sourcepin run`.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use serde_json::{Value, json};

use super::{Finished, Host, Process, Response, Run, eventually_some};

const CONFIG: &str = "sourcepin.yaml";

/// The binary under test: `LAB_SOURCEPIN` if that is set, and else the one that cargo built.
pub fn binary() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let path = env::var("LAB_SOURCEPIN").or_else(|_| env::var("CARGO_BIN_EXE_sourcepin"));
        path.expect("run this through `cargo test`, or name a binary in LAB_SOURCEPIN")
    });
    &PATH
}

/// Derefs to its [`Process`], for `stderr`, `signal`, `wait_exit` and the rest.
pub struct Sourcepin {
    pub host: Host,
    /// `sourcepin.yaml` in the host's directory, so `pki/ca.crt` is a member's CA.
    pub config: PathBuf,
    /// Where [`Sourcepin::get`] goes. Change it if the config moves the admin listener.
    pub admin: String,
    process: Process,
}

impl Sourcepin {
    /// Runs with a config that has `admin:` on, and waits until `/readyz` passes.
    #[track_caller]
    pub fn start(host: &Host, config: &str) -> Self {
        let sourcepin = Self::spawn(host, config);
        sourcepin.wait_ready();
        sourcepin
    }

    /// Runs without waiting.
    pub fn spawn(host: &Host, config: &str) -> Self {
        Self::spawn_with(host, host.command(binary()), config)
    }

    /// Runs `command`, which may wrap [`binary`] in `setpriv` or `prlimit`, with `run --config FILE` added.
    pub fn spawn_with(host: &Host, mut command: Command, config: &str) -> Self {
        let config = host.write(CONFIG, config);
        let process = command
            .args(["run", "--config"])
            .arg(&config)
            .background(&format!("sourcepin on {}", host.name));
        Self { host: host.clone(), config, admin: "127.0.0.1:2391".to_owned(), process }
    }

    /// Runs a subcommand that ends by itself, such as `check` or `pin`, with this config.
    pub fn once(host: &Host, subcommand: &str, config: impl AsRef<[u8]>) -> Finished {
        host.command(binary())
            .args([subcommand, "--config"])
            .arg(host.write(CONFIG, config))
            .finish()
    }

    /// Replaces the config by rename.
    pub fn rewrite(&self, config: &str) {
        fs::rename(self.host.write("sourcepin.new", config), &self.config).unwrap();
    }

    #[track_caller]
    pub fn wait_ready(&self) {
        self.wait_status("/readyz", 200);
    }

    /// Waits until an admin endpoint answers with `status`.
    #[track_caller]
    pub fn wait_status(&self, path: &str, status: u16) -> Response {
        eventually_some(&format!("{path} on {} answers {status}", self.host.name), || {
            self.assert_running();
            self.host.get(&self.admin, path).ok().filter(|response| response.status == status)
        })
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.host.get(&self.admin, path).unwrap()
    }

    /// See [`Response::metric`].
    pub fn metric(&self, selector: &str) -> Option<f64> {
        self.get("/metrics").metric(selector)
    }

    /// Every `open` and `close` record so far.
    pub fn records(&self) -> Vec<Value> {
        self.lines().into_iter().filter(|line| !line["path"].is_null()).collect()
    }

    /// Every mark so far, such as `start` and `lost`.
    pub fn marks(&self) -> Vec<Value> {
        self.lines().into_iter().filter(|line| line["path"].is_null()).collect()
    }

    fn lines(&self) -> Vec<Value> {
        let output = self.stdout();
        let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines
            .map(|line| {
                serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))
            })
            .collect()
    }

    /// Waits for the first record that has all of `pattern`'s fields, as in `json!({"outcome": "denied"})`.
    #[track_caller]
    pub fn record(&self, pattern: Value) -> Value {
        let fields = pattern.as_object().unwrap();
        self.record_where(&pattern.to_string(), |record| {
            fields.iter().all(|(name, value)| &record[name] == value)
        })
    }

    /// Waits for the `open` or `close` record of the connection from `client`.
    #[track_caller]
    pub fn record_of(&self, event: &str, client: SocketAddr) -> Value {
        self.record(json!({"event": event, "client": client}))
    }

    #[track_caller]
    pub fn record_where(&self, what: &str, matches: impl Fn(&Value) -> bool) -> Value {
        eventually_some(&format!("a record: {what}"), || self.records().into_iter().find(&matches))
    }
}

impl Deref for Sourcepin {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Sourcepin {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
