//! New cgroups for one node, so that kubelet's own are made below them and go with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::{PATIENCE, Signal};

/// Dropping it ends the processes in them.
pub struct Cgroups(pub Vec<PathBuf>);

impl Cgroups {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        let name = format!("sourcepin-lab-{:08x}", fastrand::u32(..));
        let mut made = Self(Vec::new());
        for parent in parents() {
            let cgroup = parent.join(&name);
            fs::create_dir(&cgroup).unwrap();
            made.0.push(cgroup.clone());
            // In version 1, a new cpuset has no CPU and no memory.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if let Ok(inherited) = fs::read(parent.join(file)) {
                    fs::write(cgroup.join(file), inherited).unwrap();
                }
            }
        }
        made
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.0.iter().any(|cgroup| cgroup.exists()) && start.elapsed() < PATIENCE {
            self.0.iter().for_each(|cgroup| clear(cgroup));
            sleep(Duration::from_millis(20));
        }
    }
}

/// This process's cgroup in each hierarchy; or with version 2 alone, the root, since there only a
/// cgroup with no processes can give a child controllers.
fn parents() -> Vec<PathBuf> {
    if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        return vec!["/sys/fs/cgroup".into()];
    }
    let own = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let hierarchy = if controllers.is_empty() { "unified" } else { controllers };
        Some(PathBuf::from(format!(
            "/sys/fs/cgroup/{}{path}",
            hierarchy.trim_start_matches("name=")
        )))
    };
    let lines = fs::read_to_string("/proc/self/cgroup").unwrap();
    lines.lines().filter_map(own).filter(|path| path.exists()).collect()
}

/// Ends the node's processes, and removes the cgroups that are empty by now.
fn clear(cgroup: &Path) {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.filter(|path| path.is_dir()).for_each(|child| clear(&child));
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 1) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    let _ = fs::remove_dir(cgroup);
}
