//! Does what a fix says, exactly as it is printed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use serde::Deserialize;

use crate::support::{Finding, mentions};
use lab::{Host, Member, Run, binary, tool};

#[derive(Debug, Deserialize)]
pub struct Step {
    pub node: Option<String>,
    pub action: String,
    pub settings: Vec<String>,
    pub commands: Vec<String>,
    pub restarts_etcd: bool,
    pub alternative: bool,
}

/// Steps that together end a fault.
#[derive(Debug)]
pub struct Cure(pub Vec<Step>);

impl Finding {
    fn cures(&self) -> Vec<Cure> {
        let mut cures: Vec<Cure> = Vec::new();
        for step in &self.steps {
            let step: Step = serde_json::from_value(step.clone()).unwrap();
            let mut lines = step.settings.iter().chain(&step.commands);
            assert!(lines.all(|line| self.fix.contains(line)), "not as printed: {self:#?}");
            match cures.last_mut().filter(|_| !step.alternative) {
                Some(cure) => cure.0.push(step),
                None => cures.push(Cure(vec![step])),
            }
        }
        cures
    }

    pub fn first_cure(&self) -> Cure {
        self.cures().remove(0)
    }

    /// The cure whose first step says `words`.
    #[track_caller]
    pub fn cure(&self, words: &str) -> Cure {
        let found = self.cures().into_iter().find(|cure| mentions(&cure.0[0].action, words));
        found.unwrap_or_else(|| panic!("no cure that says {words:?} in {self:#?}"))
    }
}

impl Cure {
    /// Gives etcd the flags and variables, restarts it where a step says so, and runs the commands.
    #[track_caller]
    pub fn follow(&self, member: &mut Member) {
        for step in &self.0 {
            step.set_on(member);
            if step.restarts_etcd {
                member.start();
                member.host.wait_listening(member.listen_client_port());
            }
            step.run_on(&member.host);
        }
    }

    /// For a cure that has only commands.
    #[track_caller]
    pub fn run_on(&self, host: &Host) {
        assert!(self.0.iter().all(|step| step.settings.is_empty()), "{self:#?}");
        assert!(self.0.iter().any(|step| !step.commands.is_empty()), "{self:#?}");
        self.0.iter().for_each(|step| step.run_on(host));
    }

    pub fn settings(&self) -> Vec<&str> {
        self.0.iter().flat_map(|step| &step.settings).map(String::as_str).collect()
    }
}

impl Step {
    #[track_caller]
    pub fn set_on(&self, member: &mut Member) {
        for setting in &self.settings {
            let (name, value) = setting.split_once('=').unwrap_or_else(|| panic!("{self:#?}"));
            match name.strip_prefix("--") {
                Some(flag) => member.set(flag, value),
                None => member.env(name, value),
            };
        }
    }

    #[track_caller]
    pub fn run_on(&self, host: &Host) {
        if !self.commands.is_empty() {
            shell(host).args(["-ec", &self.commands.join("\n")]).run();
        }
    }
}

/// A shell on the host, with the programs that a node has. Its `systemctl` only reloads, by the
/// process id in the host's `UNIT.pid`.
pub fn shell(host: &Host) -> Command {
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = reload ] && kill -HUP \"$(cat {}$2.pid)\"\n",
        host.path("").display()
    );
    let systemctl = host.write("bin/systemctl", script);
    fs::set_permissions(&systemctl, fs::Permissions::from_mode(0o755)).unwrap();
    // They are there already after an earlier call.
    let _ = symlink(tool("etcdctl-3.5"), systemctl.with_file_name("etcdctl"));
    let _ = symlink(binary(), systemctl.with_file_name("sourcepin"));
    let folders = [systemctl.with_file_name(""), tool("ip").with_file_name(""), "/usr/bin".into()];
    let mut command = host.command("sh");
    command.env("PATH", std::env::join_paths(folders).unwrap());
    command
}
