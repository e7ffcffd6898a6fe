//! Real systemd, as a user's manager that reads only the lab's own system unit folders.

use std::fs;
use std::path::Path;
use std::process::Command;

use lab::kubeadm::Cgroups;
use lab::{Host, Process, Run, eventually, tool};

const RUNTIME: &str = "/run/manager";
const UNIT_PATH: &str = "/etc/systemd/system:/run/systemd/system:/usr/lib/systemd/system";

pub struct ServiceManager {
    _process: Process,
    _cgroups: Cgroups,
}

impl ServiceManager {
    /// Needs real root, and an empty root folder, so that none of the machine's units can start.
    pub fn start(host: &Host) -> Self {
        assert!(!Path::new("/usr/lib/systemd/system/sysinit.target").exists());
        for target in ["default", "basic"] {
            lab::write(format!("/run/systemd/system/{target}.target"), "[Unit]\n");
        }
        fs::create_dir(RUNTIME).unwrap();
        let cgroups = Cgroups::new();
        let script =
            r#"for cgroup; do echo $$ >"$cgroup/cgroup.procs" || exit; done; exec "$0" --user"#;
        let mut command = host.command("sh");
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", RUNTIME);
        command.env("XDG_RUNTIME_DIR", RUNTIME).env("SYSTEMD_UNIT_PATH", UNIT_PATH);
        command.env("SYSTEMD_ENVIRONMENT_GENERATOR_PATH", RUNTIME);
        command.env("SYSTEMD_GENERATOR_PATH", RUNTIME).env("SYSTEMD_LOG_TARGET", "console");
        let process = command
            .args(["-c", script])
            .arg(tool("systemd"))
            .args(&cgroups.0)
            .background("systemd");
        eventually("systemd listens", || {
            process.assert_running();
            Path::new(RUNTIME).join("systemd/private").exists()
        });
        Self { _process: process, _cgroups: cgroups }
    }

    /// Reads the units again, and starts this one anew.
    pub fn restart(&self, unit: &str) {
        for arguments in [&["daemon-reload"][..], &["restart", unit]] {
            let mut systemctl = Command::new(tool("systemctl"));
            let done =
                systemctl.env("XDG_RUNTIME_DIR", RUNTIME).arg("--user").args(arguments).finish();
            assert!(done.success() && done.stderr.is_empty(), "{done:?}");
        }
    }
}
