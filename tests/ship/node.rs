//! A master with a real containerd and kubelet. A lab can have one, since it takes over /etc.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::release::{self};
use lab::kubeadm::{Runtime, pack_image, pause_image, search_path};
use lab::{self, Host, Lab, Run, Signal, eventually, eventually_some, tool};

pub const CONFIG: &str = "/etc/sourcepin/config.yaml";
pub const MANIFEST: &str = "/etc/kubernetes/manifests/sourcepin.yaml";
pub const ADMIN: &str = "127.0.0.1:2391";

pub struct Node {
    pub host: Host,
    runtime: Runtime,
}

impl Node {
    /// containerd runs. kubelet waits for [`Node::start_kubelet`], as it does before `kubeadm join`.
    pub fn new(lab: &Lab, host: &Host) -> Self {
        private_file_systems(lab);
        nix::unistd::sethostname(&host.name).unwrap();
        fs::create_dir_all("/etc/kubernetes/manifests").unwrap();
        let config = "/var/lib/kubelet/config.yaml";
        let kubelet =
            format!("until [ -e {config} ]; do sleep 0.1; done; exec kubelet --config {config}");
        let runtime = Runtime::start(host, host.command("env"), &["sh", "-c", &kubelet]);
        eventually("containerd answers", || {
            runtime.process.assert_running();
            Path::new("/run/containerd/containerd.sock").exists()
                && ctr("version").finish().success()
        });
        Self { host: host.clone(), runtime }
    }

    pub fn start_kubelet(&self) {
        self.load(&pause_image());
        let draft = lab::write("/var/lib/kubelet/config.new", include_str!("kubelet.yaml"));
        fs::rename(draft, "/var/lib/kubelet/config.yaml").unwrap();
        self.host.wait_listening(10255);
    }

    pub fn signal_kubelet(&self, signal: Signal) {
        self.runtime.process.signal(signal);
    }

    /// Makes an image archive. See scripts/image.py for the arguments.
    pub fn pack(&self, name: &str, arguments: &[String]) -> PathBuf {
        pack_image(name, arguments)
    }

    pub fn load(&self, archive: &Path) {
        ctr("images import").arg(archive).run();
    }

    /// Every name in containerd's store.
    pub fn images(&self) -> String {
        ctr("images list --quiet").run()
    }

    /// Runs the released binary under a strict umask. `arguments` are split at spaces.
    pub fn sourcepin(&self, arguments: &str) -> Command {
        let mut command = self.host.command("sh");
        command.args(["-c", r#"umask 077; exec "$@""#, "sh"]).arg(release::binary());
        command.args(arguments.split_whitespace()).env("PATH", search_path());
        command
    }

    /// `install`, with the released image.
    pub fn install(&self, arguments: &str) -> Command {
        let mut command = self.sourcepin(&format!("install {arguments} --image-archive"));
        command.arg(release::image());
        command
    }

    /// kubelet's status of a pod's container, once that is running.
    pub fn container(&self, pod: &str) -> Option<Value> {
        let pods = self.host.get("127.0.0.1:10255", "/pods").ok()?;
        let pods: Value = serde_json::from_str(&pods.body).ok()?;
        let pods = pods["items"].as_array()?.iter();
        let mut statuses = pods.map(|pod| &pod["status"]["containerStatuses"][0]);
        statuses.find(|it| it["name"] == pod && it["state"]["running"].is_object()).cloned()
    }

    /// The container's id, once it passes its readiness probe.
    #[track_caller]
    pub fn wait_ready(&self, pod: &str) -> String {
        eventually_some(&format!("kubelet finds {pod} ready"), || {
            let status = self.container(pod).filter(|status| status["ready"] == true)?;
            Some(status["containerID"].as_str()?.trim_start_matches("containerd://").to_owned())
        })
    }

    /// What a shell script prints in sourcepin's container, with its user, mounts and capabilities.
    pub fn in_pod(&self, script: &str) -> String {
        // The image has no shell, so one is lent through a mount.
        let shell = "/etc/sourcepin/busybox";
        fs::copy(tool("busybox"), shell).unwrap();
        let (id, exec) = (self.wait_ready("sourcepin"), fastrand::u32(..));
        // `ctr` sometimes loses the output of a process that ends quickly, so it goes to a file.
        let output = "/dev/shm/output";
        let script = format!("exec >{output} 2>&1; cat() {{ {shell} cat \"$@\"; }}; {script}");
        ctr(&format!("tasks exec --exec-id {exec} {id} {shell} sh -c")).arg(script).run();
        fs::remove_file(shell).unwrap();
        let processes = ctr(&format!("tasks ps {id}")).run();
        let pid: u32 = processes.split_whitespace().find_map(|word| word.parse().ok()).unwrap();
        fs::read_to_string(format!("/proc/{pid}/root{output}")).unwrap()
    }

    pub fn metric(&self, selector: &str) -> Option<f64> {
        self.host.get(ADMIN, "/metrics").ok()?.metric(selector)
    }

    /// All that `install` may touch: files, images, rules and routes.
    pub fn state(&self) -> String {
        let files = "find /etc/kubernetes /etc/sourcepin /var/lib/sourcepin -name members.json -o -type f -exec sha256sum {} + -printf '%p %m %g\n' \
                     -o -print 2>/dev/null | sort";
        let files = Command::new("sh").args(["-c", files]).run();
        let routing = ["rule", "-6 rule", "-4 route show table all"].map(|what| self.host.ip(what));
        files + &self.images() + &routing.concat()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "tail --verbose --lines 12 /var/log/pods/*/*/*.log | cut -c -900";
            eprint!("{}", Command::new("sh").args(["-c", logs]).finish().stdout);
        }
    }
}

pub fn ctr(arguments: &str) -> Command {
    let mut command = Command::new(tool("ctr"));
    command.arg("--namespace=k8s.io").args(arguments.split_whitespace());
    command
}

fn private_file_systems(lab: &Lab) {
    let mount = |arguments: &str| Command::new("mount").args(arguments.split(' ')).run();
    let [upper, work] = ["etc-upper", "etc-work"].map(|name| lab.path(name).display().to_string());
    fs::create_dir(&upper).and_then(|()| fs::create_dir(&work)).unwrap();
    mount(&format!("-t overlay -o lowerdir=/etc,upperdir={upper},workdir={work} etc /etc"));
    mount("-t tmpfs lib /var/lib");
    mount("-t tmpfs log /var/log");
    // The overlay shows the machine's own files again, and a real master has these.
    for name in ["hosts", "resolv.conf"] {
        let path = Path::new("/etc").join(name);
        let _ = fs::remove_file(&path);
        fs::copy(lab.path(name), path).unwrap();
    }
    for folder in ["/etc/kubernetes", "/etc/sourcepin"] {
        let _ = fs::remove_dir_all(folder);
    }
}
